"""Opens what earlier releases stored. No other code knows of versions."""

from vl_lightning.migrations.formats import (
    FORMAT_VERSION,
    NewerFormat,
    is_unrecorded_output,
    upgraded_config,
    upgraded_description,
    upgraded_state,
    version_of,
)

__all__ = [
    "FORMAT_VERSION",
    "NewerFormat",
    "is_unrecorded_output",
    "upgraded_config",
    "upgraded_description",
    "upgraded_state",
    "version_of",
]
