"""Sums of money in the user's currency. Nothing is converted: a currency is only a label."""

from elastic.common.defaults import PRICE_PER_GPU_HOUR
from elastic.common.diagnostics import ASSUMPTION, Diagnosed, Diagnostic
from elastic.common.errors import InputError

DOLLARS = "USD"
_SIGNS = {"USD": "$", "EUR": "€", "GBP": "£", "JPY": "¥", "INR": "₹"}
_MOST_LETTERS = 4


def require_currency(currency: str) -> None:
    """Refuse what is neither a currency's code nor its sign."""
    is_word = currency.isprintable() and not any(c.isdigit() or c.isspace() for c in currency)
    if not (is_word and 0 < len(currency) <= _MOST_LETTERS):
        raise InputError(f"--currency {currency} is not one. Write a code or a sign, as EUR or €.")


def money(amount: float | None, currency: str = DOLLARS) -> str:
    """An estimated sum, to three significant digits or to the cent: `$12,300` or `CHF 0.45`."""
    if amount is None:
        return ""
    if 0 < amount < 9.995:
        return f"{sign_of(currency)}{max(amount, 0.01):.2f}"
    return f"{sign_of(currency)}{float(f'{amount:.3g}'):,.0f}"


def exact_money(amount: float, currency: str = DOLLARS) -> str:
    """A sum that the user gave, such as a price or a budget: `$2` or `€1.80`."""
    number = f"{amount:,.10g}"
    return sign_of(currency) + number + ("0" if number[-2:-1] == "." else "")


def sign_of(currency: str) -> str:
    """What stands before a sum: a currency's sign, or else its code and a space."""
    return _SIGNS.get(currency.upper(), f"{currency.upper()} " if currency.isalpha() else currency)


def assumed_price(currency: str) -> Diagnostic:
    """The assumption that is made where no price is given."""
    price = exact_money(PRICE_PER_GPU_HOUR, currency)
    return Diagnostic("common.assumed_price", ASSUMPTION, price=price)


def is_price_assumed(result: Diagnosed) -> bool:
    """Whether any of a result's costs rests on the assumed price."""
    return any(one.code == "common.assumed_price" for one in result.diagnostics)
