"""A request for recommendations and its response, as HTTP and `Recommender` exchange them."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, UnsetType

from nextpick.config.feeds import DEFAULT_FEED
from nextpick.config.rules import Rules
from nextpick.errors import UsageError
from nextpick.records.events import MAX_ID_LENGTH, Recommendation
from nextpick.records.placeholders import PLACEHOLDER_USER_IDS
from nextpick.records.placeholders import normalize_id as normalize_id

MAX_BASKET_SIZE = 200
MAX_EXCLUDED_ITEMS = 1000
MAX_CANDIDATES = 1000
MAX_OFFSET = 1000
MAX_NAME_LENGTH = 100  # of a placement or a market

RequestId = Annotated[str, Meta(max_length=MAX_ID_LENGTH, pattern=r"^[^\x00]*$")] | int
CandidateId = Annotated[str, Meta(max_length=MAX_ID_LENGTH)] | int  # It is never a key, so it needs no slow pattern.
Offset = Annotated[int, Meta(ge=0, le=MAX_OFFSET)]
RequestName = Annotated[str, Meta(max_length=MAX_NAME_LENGTH, pattern=r"^[^\x00]*$")]


class RecommendationRequest(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    session_id: Annotated[RequestId | None, Meta(description="The session to recommend for.")] = None
    user_id: Annotated[RequestId | None, Meta(description="The user, if logged in.")] = None
    item_id: Annotated[RequestId | None, Meta(description="The item in view, whose event may still be in Kafka.")] = (
        None
    )
    event_id: Annotated[RequestId | None, Meta(description="The id of that event, so that it counts once.")] = None
    items: Annotated[
        tuple[RequestId, ...], Meta(max_length=MAX_BASKET_SIZE, description="A basket, oldest first.")
    ] = ()
    feed: str = DEFAULT_FEED
    count: Annotated[int, Meta(ge=1, le=500)] | None = None
    rules: Annotated[Rules | None, Meta(description="Rules that apply in addition to the feed's.")] = None
    explain: Annotated[bool, Meta(description="Add `titles`, `why` and `from_counts` to the response.")] = False
    placement: Annotated[RequestName | None, Meta(description="Where the list is shown; logs an impression.")] = None
    market: Annotated[RequestName | int | None, Meta(description="The market whose stock and prices apply.")] = None
    offset: Annotated[Offset | None, Meta(description="For paging: the number of items on earlier pages.")] = None
    exclude_items: Annotated[
        tuple[RequestId, ...], Meta(max_length=MAX_EXCLUDED_ITEMS, description="Items to leave out of the list.")
    ] = ()

    def __post_init__(self) -> None:
        if self.user_id in PLACEHOLDER_USER_IDS:
            self.user_id = None
        self.placement = self.placement or None


class RankRequest(RecommendationRequest, kw_only=True, gc=False):
    """A request to order the caller's own items. `count` and `offset` do not apply to it."""

    candidates: Annotated[tuple[CandidateId, ...], Meta(max_length=MAX_CANDIDATES, description="The items to order.")]

    def list_candidate_ids(self) -> list[str]:
        """Return the distinct `candidates` as strings, in the caller's order."""
        return list(dict.fromkeys(map(str, self.candidates)))


class Explanation(msgspec.Struct, gc=False):
    """One of the user's items, and the fraction of a recommendation's score gain that is due to it."""

    item_id: str
    title: str
    weight: float
    source: Annotated[Literal["counts"] | UnsetType, Meta(description="Set if the weight is of co-visits.")] = UNSET


class RecommendationResponse(Recommendation, gc=False):
    """A recommendation record, with the fields that only a request can have."""

    fallback: Annotated[str | UnsetType, Meta(description="Why the session's state could not be used.")] = UNSET
    experiment: Annotated[str | UnsetType, Meta(description="The experiment on the request's placement.")] = UNSET
    variant: Annotated[str | UnsetType, Meta(description="The variant of that experiment that answered.")] = UNSET
    titles: list[str] | UnsetType = UNSET
    why: list[list[Explanation]] | UnsetType = UNSET
    from_counts: Annotated[list[bool] | UnsetType, Meta(description="Whether the online ranker added each item.")] = (
        UNSET
    )


def build_request[Request: RecommendationRequest](
    parameters: Mapping[str, Any], request_type: type[Request]
) -> Request:
    """Validate the keyword arguments of a Python call, and raise `UsageError` if one is invalid."""
    try:
        return msgspec.convert({name: _convert_argument(value) for name, value in parameters.items()}, request_type)
    except msgspec.ValidationError as error:
        raise UsageError(f"Invalid option: {error}") from None


def _convert_argument(value: Any) -> Any:
    """Return an iterable of ids, such as an array or a data frame's column, as a list of built-in values."""
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        return list(map(_convert_scalar, value))
    return _convert_scalar(value)


def _convert_scalar(value: Any) -> Any:
    """Return a NumPy integer or string as a built-in one."""
    if isinstance(value, str):
        return str(value)
    return int(value) if isinstance(value, Integral) and not isinstance(value, bool) else value
