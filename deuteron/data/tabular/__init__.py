"""From a file's columns to scaled samples and labels, and from outputs to predictions.

Start with `loading`. It picks the `columns`, refuses `identifiers`, encodes the `features` and
`targets`, and finds a `scaling`. The result is `labelled` data, of which some rows are held out.
`predictions` writes a model's outputs in the same terms.
"""
