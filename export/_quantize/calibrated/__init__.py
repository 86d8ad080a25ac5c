"""The quantizer that looks at what a decoder does with text. docs/quantizing.md describes its steps."""
