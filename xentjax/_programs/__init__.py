"""Tools that read or rewrite a traced program."""

from xentjax._programs.autocast import autocast, full_precision
from xentjax._programs.diagnose import diagnose
from xentjax._programs.report import Report

__all__ = ["Report", "autocast", "diagnose", "full_precision"]
