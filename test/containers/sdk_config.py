"""Runs in an SDK's environment."""

import jsonschema


def check_less_often():
    """At each look-up in its config, the SDK checks its own schema. That is most of its time."""
    jsonschema.validate = lambda config, schema: jsonschema.Draft202012Validator(schema).validate(
        config
    )
