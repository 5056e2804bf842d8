"""What a workbook's cell shows, for the number formats that show the same on any computer."""

import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Decimal, localcontext

# openpyxl's names for the two formats that Excel takes from the computer's regional settings.
_REGIONAL = ("mm-dd-yy", "m/d/yy h:mm")
_LITERAL = r'(?:[$€£¥ ]|[\\_].|"[^"]*")*'
_NUMBER = re.compile(
    rf"(?P<before>{_LITERAL})(?P<commas>#,##(?=0(?!0)))?(?P<whole>0+)(?:\.(?P<places>0+))?(?P<after>%?{_LITERAL})"
)
_DATE = re.compile(r"(?:(?:yyyy|yy|mm?|dd?|hh?|ss)(?![a-z])|[-/.:, ])+")
_DATE_FIELD = re.compile(r"(?P<minutes>(?<=h.)mm?|mm?(?=.s))|[a-z]+")
_STRFTIME = {"yyyy": "%Y", "yy": "%y", "m": "%m", "d": "%d", "h": "%H", "s": "%S"}


def shown(value: object, number_format: str) -> str | None:
    """None where only a spreadsheet program can tell."""
    is_plain = number_format.lower() in ("general", "@")
    if isinstance(value, str):
        return value if "@" not in number_format or re.search(r"(?:^|;)(?:_.)?@(?:_.)?$", number_format) else None
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int) and is_plain:
        return str(value)
    if isinstance(value, int | float):
        digits = f"{value:.15G}"  # all that a spreadsheet keeps
        return digits if is_plain else _number(Decimal(digits), number_format)
    if isinstance(value, date | time) and number_format not in _REGIONAL:
        return _moment(value, number_format.lower().removesuffix(";@").replace("\\", ""))
    return None


def _number(value: Decimal, number_format: str) -> str | None:
    match = _NUMBER.fullmatch(number_format)
    if not match:
        return None
    if match["after"].startswith("%"):
        value *= 100
    places = len(match["places"] or "")
    width = len(match["whole"]) + (places + 1 if places else 0)
    with localcontext(rounding=ROUND_HALF_UP):
        digits = format(abs(value), f"0{width}{',' if match['commas'] else ''}.{places}f")
    sign = "-" if value < 0 and digits.strip("0.") else ""
    return sign + _literal(match["before"]) + digits + _literal(match["after"])


def _literal(text: str) -> str:
    """An underscore only makes room for the next character."""
    return re.sub(r'_.|\\(.)|"([^"]*)"', lambda match: match[1] or match[2] or "", text)


def _moment(value: date | time, number_format: str) -> str | None:
    is_time_of_day = isinstance(value, time)
    if not _DATE.fullmatch(number_format) or is_time_of_day and re.search("[yd]", number_format):
        return None
    moment = datetime.combine(date.min, value) if isinstance(value, time) else value
    moment += timedelta(milliseconds=500)  # to the nearest second

    def field(match: re.Match[str]) -> str:
        code = "%M" if match["minutes"] else _STRFTIME.get(match[0]) or _STRFTIME[match[0][0]]
        digits = moment.strftime(code)
        return str(int(digits)) if len(match[0]) == 1 else digits

    return _DATE_FIELD.sub(field, number_format)
