"""From a volume to its objects: their labels, and a table with a row for each.

    workers   a finder labels each block --> fragments: its runs of voxels, their sums, and its seams
    caller    merge: which fragments are one object, and its id --> table
    workers   paint the runs with those ids --> labels

Each block is read and labelled once. All that follows needs only the fragments, which are small.
"""
