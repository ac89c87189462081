"""A pattern for each `format` that the engine knows. Any other format is only a note."""

_HEX = "[0-9a-fA-F]"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = (
    "(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
)
_DATE = f"(?:{_YEAR}-(?:{_DAY})|(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](?:\.[0-9]{{1,12}})?(?:[Zz]|[+-]{_MINUTE})"
_N = "[0-9]{1,9}"
_HOURS = f"T(?:{_N}H(?:{_N}M(?:{_N}S)?)?|{_N}M(?:{_N}S)?|{_N}S)"
_DAYS = f"(?:{_N}Y(?:{_N}M(?:{_N}D)?)?|{_N}M(?:{_N}D)?|{_N}D)"
# Two hyphens in a row may mark Punycode, which has rules of its own.
_LABEL = "[A-Za-z0-9](?:-?[A-Za-z0-9]){0,30}"
_HOST = rf"{_LABEL}(?:\.{_LABEL}){{0,7}}"
_WORD = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
_BYTE = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_BYTE}(?:\.{_BYTE}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(least: int, most: int) -> str:
    run = f"(?:{_GROUP}(?::{_GROUP}){{{max(least, 1) - 1},{most - 1}}})" if most else "(?:)"
    return run if least else run + "?"


_SHORTENED = "|".join(f"{_groups(before, before)}::{_groups(0, 7 - before)}" for before in range(8))
_IPV6 = f"(?:{_groups(8, 8)}|{_SHORTENED}|::(?:[fF]{{4}}:)?{_IPV4})"
_PLAIN = f"[A-Za-z0-9._~!$&'()*+,;=-]|%{_HEX}{{2}}"
_SEGMENT = f"(?:{_PLAIN}|[:@])"
_AUTHORITY = rf"(?:(?:{_PLAIN}|:)*@)?(?:\[{_IPV6}\]|(?:{_PLAIN})*)(?::[0-9]{{1,5}})?"
_PATH = f"(?://{_AUTHORITY}(?:/{_SEGMENT}*)*|/?(?:{_SEGMENT}+(?:/{_SEGMENT}*)*)?)"
_TAIL = f"(?:{_SEGMENT}|[/?])*"
_BASE64 = "(?:X{4})*(?:X{2}==|X{3}=)?"


def _uuid(version: str = _HEX, variant: str = _HEX) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


#: A finished answer is checked against these.
ASSERTED = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": f"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|{_N}W)",
    "email": rf"{_WORD}(?:\.{_WORD})*@{_LABEL}\.{_HOST}",
    "hostname": _HOST,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uuid": _uuid(),
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:{_PATH}(?:\?{_TAIL})?(?:#{_TAIL})?",
}
#: pydantic's own. It refuses any other text for them, so the grammar follows them where it can.
ADVISED = {
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    "base64": _BASE64.replace("X", "[A-Za-z0-9+/]"),
    "base64url": _BASE64.replace("X", "[A-Za-z0-9_-]"),
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
}
_LENGTHS = {"email": "(?=[^@]{1,64}@[^@]{1,189}$)", "hostname": "(?=[^@]{1,253}$)"}


def pattern_of(name: str) -> str:
    return f"^{_LENGTHS.get(name, '')}(?:{ASSERTED.get(name) or ADVISED[name]})$"
