"""The model as data: tensors, operators and subgraphs. Knows no engine and no file format."""
