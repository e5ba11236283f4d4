"""What is checked, as tables. Nothing here imports JAX or torch."""

from parity.cases.case import Case
from parity.cases.dense import DENSE_CASES
from parity.cases.functions import FUNCTION_CASES
from parity.cases.tables import TABLE_CASES

__all__ = ["CASES", "Case"]

CASES: dict[str, Case] = {case.name: case for case in (*DENSE_CASES, *TABLE_CASES, *FUNCTION_CASES)}
