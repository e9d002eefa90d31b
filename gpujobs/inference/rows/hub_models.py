"""Models of sentence-transformers and transformers, loaded and fed by those libraries' own code."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from gpujobs.devices import Device
from gpujobs.errors import GpujobsError, InputError, require
from gpujobs.inference.rows.columns import OutputError
from gpujobs.inference.rows.models import ModelOptions, RowModel
from gpujobs.inference.rows.pictures import on_threads, open_picture
from gpujobs.kernels.frameworks import PYTORCH

EXTRA = "transformers"
_CHARACTERS_PER_TOKEN = 4
_OTHER_HEADS = ("TokenClassification", "QuestionAnswering", "MultipleChoice", "Detection", "Segmentation")
_CROSS_ENCODER_MARKS = ("sentence_transformers", "sbert_ce_default_activation_function")
"""Where older releases of sentence-transformers kept a cross-encoder's activation."""


def _transformers() -> Any:
    library = require("transformers", EXTRA, "a model from Hugging Face")
    library.utils.logging.disable_progress_bar()
    return library


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except (GpujobsError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())
        hint = "; if you trust its code, give --trust-code" if "trust_remote_code" in cause else ""
        raise InputError(f"the model {name} can't be loaded: {cause[:400]}{hint}") from error


def load_from_hub(options: ModelOptions, device: Device) -> RowModel:
    library, name = _transformers(), options.name
    PYTORCH.module("common").check_device(device)
    with _loading(name):
        settings = _json_file(library, name, "config_sentence_transformers.json") or {}
        kind = settings.get("model_type", "SentenceTransformer")
        if kind not in ("SentenceTransformer", "CrossEncoder"):  # it would load, with another pooling
            raise InputError(f"{name} is a {kind}, which gives no one vector; use map_batches from Python")
        if kind == "SentenceTransformer" and _json_file(library, name, "modules.json"):
            return _Embedder(options, device)
        config = library.AutoConfig.from_pretrained(name, trust_remote_code=options.trust_code)
        if kind == "CrossEncoder" or any(getattr(config, mark, None) for mark in _CROSS_ENCODER_MARKS):
            return _CrossEncoder(options, device)
        architecture = (config.architectures or [""])[0]
        if any(head in architecture for head in _OTHER_HEADS):
            raise InputError(
                f"{name} is a {architecture}, which gives no one row; use map_batches from Python"
            )
        if options.takes == "pictures" or architecture.endswith("Classification"):
            return _Transformer(options, device, architecture)
        return _Embedder(options, device)


def _json_file(library: Any, name: str, file: str) -> Any:
    path = library.utils.cached_file(name, file, _raise_exceptions_for_missing_entries=False)
    if path is None:
        return None
    with open(path, "rb") as opened:
        return json.load(opened)


def picture_processor(name: str, options: ModelOptions) -> Callable[[list[str]], Any]:
    with _loading(name):
        processor = _transformers().AutoImageProcessor.from_pretrained(
            name, trust_remote_code=options.trust_code
        )
    return lambda paths: processor(on_threads(open_picture, paths), return_tensors="np")


class _HubModel(RowModel):
    _tokenizer: Any

    def __init__(self, options: ModelOptions, device: Device) -> None:
        super().__init__(options)
        self._device, self._torch = device, require("torch", "torch", "this model")
        self._longest = 1 << 30

    def length(self, row: Any) -> int:
        """Counting tokens means tokenising twice, for which a GPU would have to wait."""
        texts = value if isinstance(value := self.value(row), tuple) else (value,)
        if self._device.is_gpu or not callable(self._tokenizer):
            return min(self._longest, 2 + sum(map(len, texts)) // _CHARACTERS_PER_TOKEN)
        return len(self._tokenizer(*texts, truncation=True, max_length=self._longest)["input_ids"])

    def _with_prediction(self, scores: Any, config: Any) -> Any:
        if not self.options.labelled:
            return scores
        if scores[0].numel() == 1 or config.problem_type == "regression":
            return {"scores": scores}
        return {"prediction": [config.id2label[n] for n in scores.argmax(-1).tolist()], "scores": scores}

    @contextmanager
    def _running(self, features: Any) -> Iterator[dict[str, Any]]:
        torch, half = self._torch, PYTORCH.module("common").HALF_TYPES.get(self.options.precision)
        with (
            torch.inference_mode(),
            torch.autocast(torch.device(self._device).type, half) if half else nullcontext(),
        ):
            yield {key: v.to(self._device) if torch.is_tensor(v) else v for key, v in features.items()}


class _SentenceModel(_HubModel):
    def __init__(self, options: ModelOptions, device: Device, kind: str) -> None:
        super().__init__(options, device)
        library = require("sentence_transformers", EXTRA, "this model")
        self._model = getattr(library, kind)(
            options.name, device=str(device), trust_remote_code=options.trust_code
        ).eval()
        self._tokenizer = getattr(self._model, "tokenizer", None)
        self._longest = self._model.max_seq_length or self._longest
        default = self._model.prompts.get(self._model.default_prompt_name)
        self._prompt = default if options.prompt is None else options.prompt

    def prepare(self, rows: Any) -> Any:
        values = [*map(self.value, rows)]
        inputs = on_threads(open_picture, values) if self.options.takes == "pictures" else values
        return self._model.preprocess(inputs, prompt=self._prompt)


class _Embedder(_SentenceModel):
    """What `SentenceTransformer.encode` gives. For a plain transformers model that is the tokens' mean."""

    def __init__(self, options: ModelOptions, device: Device) -> None:
        if len(options.columns) > 1:
            raise InputError(f"{options.name} embeds one text at a time; give one --column")
        super().__init__(options, device, "SentenceTransformer")
        if getattr(self._tokenizer, "pad_token", "") is None:  # as in GPT-2. The mask hides whichever it is.
            self._tokenizer.pad_token, self._tokenizer.padding_side = self._tokenizer.eos_token, "right"

    def __call__(self, prepared: Any) -> Any:
        with self._running(prepared) as features:
            embeddings = self._model(features)["sentence_embedding"][:, : self._model.truncate_dim].float()
        return {"embedding": embeddings} if self.options.labelled else embeddings


class _CrossEncoder(_SentenceModel):
    """What `CrossEncoder.predict` gives, which has the model's own activation and not a pipeline's."""

    def __init__(self, options: ModelOptions, device: Device) -> None:
        if len(options.columns) != 2:
            raise InputError(f"{options.name} scores pairs of texts; give two names after --column")
        super().__init__(options, device, "CrossEncoder")

    def __call__(self, prepared: Any) -> Any:
        with self._running(prepared) as features:
            scores = self._model(features)["scores"].float()
        scores = self._model.activation_fn(scores).reshape(len(scores), -1).squeeze(1)
        return self._with_prediction(scores, self._model.config)


class _Transformer(_HubModel):
    """A classifier's scores as transformers' pipelines give them, or a picture model's pooled output."""

    def __init__(self, options: ModelOptions, device: Device, architecture: str) -> None:
        super().__init__(options, device)
        library, name, trust = _transformers(), options.name, {"trust_remote_code": options.trust_code}
        self._classifies, for_pictures = "Classification" in architecture, options.takes == "pictures"
        if self._classifies and for_pictures != ("Image" in architecture):
            raise InputError(f"{name} is a {architecture}, which takes no {options.takes}")
        head = "ForImageClassification" if for_pictures else "ForSequenceClassification"
        loader = getattr(library, f"AutoModel{head}" if self._classifies else "AutoModel")
        model, found = loader.from_pretrained(name, output_loading_info=True, **trust)
        if missing := sorted(found["missing_keys"]):
            raise InputError(f"{name} has no weights for {missing[0]}, which would be random")
        self._model = model.to(device).eval()
        if for_pictures:
            self._processor = picture_processor(options.processor or name, options)
        else:
            self._tokenizer = library.AutoTokenizer.from_pretrained(name, **trust)
            self._longest = min(
                self._tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 1 << 30)
            )

    def prepare(self, rows: Any) -> Any:
        values = [*map(self.value, rows)]
        if self.options.takes == "pictures":
            return {key: self._torch.as_tensor(value) for key, value in self._processor(values).items()}
        texts = (
            [list(each) for each in zip(*values, strict=True)] if len(self.options.columns) > 1 else [values]
        )
        texts[0] = [(self.options.prompt or "") + text for text in texts[0]]
        if (pads := len(rows) > 1) and self._tokenizer.pad_token is None:
            raise ValueError("the model has no padding token; give --batch-size 1")
        return self._tokenizer(
            *texts, padding=pads, truncation=True, max_length=self._longest, return_tensors="pt"
        )

    def __call__(self, prepared: Any) -> Any:
        with self._running(prepared) as features:
            output = self._model(
                **{k: v.to(self._model.dtype) if v.is_floating_point() else v for k, v in features.items()}
            )
        if not self._classifies:
            if getattr(output, "pooler_output", None) is None:
                raise OutputError(f"{self.options.name} has no pooled output; use map_batches from Python")
            embeddings = output.pooler_output.flatten(1).float()
            return {"embedding": embeddings} if self.options.labelled else embeddings
        return self._with_prediction(self._scores(output.logits.float()), self._model.config)

    def _scores(self, logits: Any) -> Any:
        problem = self._model.config.problem_type
        if problem == "regression":
            return logits
        return (
            logits.sigmoid()
            if problem == "multi_label_classification" or logits.shape[1] == 1
            else logits.softmax(-1)
        )
