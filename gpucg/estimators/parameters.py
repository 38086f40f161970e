"""The estimators' parameters."""

from gpucg.fitting.settings import FIELDS, allowed, check_value
from gpucg.fitting.settings import Settings as Parameters
from gpucg.fitting.settings import check_settings as check_parameters

__all__ = ["FIELDS", "Parameters", "allowed", "check_parameters", "check_value"]
