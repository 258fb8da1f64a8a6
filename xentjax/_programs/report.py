"""Where `pickle` looks for the classes of a report that version 0.1 saved."""

from xentjax._diagnose.report import Fault, Operand, Report

__all__ = ["Fault", "Operand", "Report"]
