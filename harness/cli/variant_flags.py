"""The options that define the two sides of `ab` and `profile`."""

from typing import Annotated

from typer import Option

_PANEL = "Baseline and candidate"
_TARGET_HELP = "The {}'s command prefix, or its server's URL. Default: the recipe's engine."
_SET_HELP = "Override a recipe field for the {} only. May be repeated."

BaselineOption = Annotated[
    str | None,
    Option(metavar="COMMAND", help=_TARGET_HELP.format("baseline"), rich_help_panel=_PANEL),
]
CandidateOption = Annotated[
    str | None,
    Option(metavar="COMMAND", help=_TARGET_HELP.format("candidate"), rich_help_panel=_PANEL),
]
BaselineSetOption = Annotated[
    list[str] | None,
    Option(metavar="KEY=VALUE", help=_SET_HELP.format("baseline"), rich_help_panel=_PANEL),
]
CandidateSetOption = Annotated[
    list[str] | None,
    Option(metavar="KEY=VALUE", help=_SET_HELP.format("candidate"), rich_help_panel=_PANEL),
]
