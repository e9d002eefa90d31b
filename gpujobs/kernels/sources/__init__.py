"""The kinds of thing that can name a model. To add one, write a `ModelSource` and list it in `resolve.KINDS`.

caller    Model --> resolve --> a ModelSource for each member of the ensemble
worker    ModelSource.load --> weights --> the framework's Predictor
"""
