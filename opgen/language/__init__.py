"""The opdef language: YAML and formulas in, validated definitions and their graphs out."""
