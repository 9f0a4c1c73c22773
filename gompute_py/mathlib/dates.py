"""The proleptic Gregorian calendar. Days and months are i64 counts from the start of 1970.

Both functions count in years that start in March, so that a leap day is the last day of its year.
"""

from typing import Any

_DAYS_IN_400_YEARS = 146097
_DAYS_TO_1970, _MONTHS_TO_1970 = 719468, 1969 * 12 + 10  # from the 1st of March of the year 0


def _days_before_year(year: Any) -> Any:
    return 365 * year + year // 4 - year // 100 + year // 400


def first_day_of_month(months: Any) -> Any:
    year, month = divmod(months + _MONTHS_TO_1970, 12)
    # From March on, every five months have 153 days.
    return _days_before_year(year) + (153 * month + 2) // 5 - _DAYS_TO_1970


def month_of_day(days: Any) -> Any:
    era, day = divmod(days, _DAYS_IN_400_YEARS)
    more, day = divmod(day + _DAYS_TO_1970, _DAYS_IN_400_YEARS)
    year = (day + 1) * 400 // _DAYS_IN_400_YEARS  # It is at most one off, either way.
    year = year + (_days_before_year(year + 1) <= day) - (_days_before_year(year) > day)
    month = (5 * (day - _days_before_year(year)) + 2) // 153
    return (400 * (era + more) + year) * 12 + month - _MONTHS_TO_1970
