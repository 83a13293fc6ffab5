"""Which providers a conversation may use, and which of them takes the next step."""

from collections.abc import Collection, Sequence
from itertools import takewhile

from attrs import frozen

from ..contract import Provider
from ..errors import ArgumentError, NoProviderError
from ..prices import Price
from ..untracked import untracked
from .limiter import SHORT_WAIT, Limiters, status_of


@frozen(kw_only=True)
class Route:
    """The providers that a conversation may use. Fallback never leaves them."""

    providers: tuple[Provider, ...]
    """In order of preference."""
    model: str | None = None
    """Another model name for the first provider. The others keep their own."""
    local_only: bool = False


@untracked
@frozen(kw_only=True)
class Needs:
    """What a turn asks of its provider."""

    tools: bool = False
    structured: bool = False
    images: bool = False
    pdf: bool = False

    def lacking(self, provider: Provider) -> str | None:
        """The first need that `provider` does not meet, in words."""
        has = provider.capabilities
        if self.tools and not has.tools:
            return _WORDS["tools"]
        if self.structured and not (has.structured or has.tools):
            return _WORDS["structured"]
        if self.images and not has.images:
            return _WORDS["images"]
        if self.pdf and not has.pdf:
            return _WORDS["pdf"]
        return None


_WORDS = {"tools": "tools", "structured": "a schema", "images": "images", "pdf": "PDFs"}


def route(
    available: Sequence[Provider],
    provider: str | Provider | Sequence[str | Provider] | None = None,
    model: str | None = None,
    local_only: bool = False,
) -> Route:
    """A conversation's routing options, resolved against the runtime's providers."""
    if model is not None and not (isinstance(model, str) and model.strip()):
        raise ArgumentError("model must be the name of a model, or None for the provider's own.")
    if provider is None:
        return Route(providers=tuple(available), model=model, local_only=local_only)
    wanted = provider if isinstance(provider, list | tuple) else [provider]
    if not wanted:
        raise ArgumentError("provider is an empty list: name one, or pass None to allow any.")
    providers = tuple(_resolve(each, available) for each in wanted)
    return Route(providers=providers, model=model, local_only=local_only)


def checked(provider: Provider) -> Provider:
    """`provider`, if its id and limits make sense. Raises `ArgumentError`."""
    if not (isinstance(provider.id, str) and provider.id):
        raise ArgumentError(f"The id of a {type(provider).__name__} must be text, and not empty.")
    for name in ("max_concurrency", "requests_per_minute", "tokens_per_minute", "context_tokens"):
        limit, whole = getattr(provider, name), name in ("max_concurrency", "context_tokens")
        if limit is not None and not (
            isinstance(limit, int if whole else int | float) and limit > 0
        ):
            number = "whole number" if whole else "number"
            raise ArgumentError(f'{name} of "{provider.id}" must be a {number} above 0, or None.')
    if not isinstance(provider.price, Price | None):
        raise ArgumentError(f'price of "{provider.id}" must be a Price(input=, output=), or None.')
    return provider


def _resolve(wanted: object, available: Sequence[Provider]) -> Provider:
    if isinstance(wanted, Provider):
        return checked(wanted)
    if not isinstance(wanted, str):
        kind = type(wanted).__name__
        raise ArgumentError(f"provider must be an id, a Provider or a list of them, not {kind}.")
    for provider in available:
        if provider.id == wanted:
            return provider
    ids = ", ".join(f'"{provider.id}"' for provider in available) or "none"
    raise ArgumentError(f"No provider has the id {wanted!r}: this runtime has {ids}.")


def choose(
    route: Route,
    needs: Needs,
    limiters: Limiters,
    *,
    prefer: Provider | None = None,
    without: Collection[Provider] = (),
) -> tuple[Provider, str | None]:
    """The first provider that is ready and meets `needs`, and the model to ask it for.

    One that keeps failing, or has asked for a long wait, is chosen only if there is no other.
    `prefer` goes before the route's order, and `without` are left out. Raises `NoProviderError`.
    """
    troubled = []
    for provider in route.providers if prefer is None else (prefer, *route.providers):
        if provider in without or _why_not(provider, route, needs):
            continue
        model = (provider is route.providers[0] and route.model) or provider.model
        limiter = limiters[provider]
        own = limiter if model == provider.model else limiters.of_model(provider, model)
        if not (own.avoided() or (own is not limiter and limiter.held_for() > SHORT_WAIT)):
            return provider, model
        troubled.append((max(limiter.held_for(), own.held_for()), provider, model))
    if not troubled:
        raise _no_provider(route, needs)
    return min(troubled, key=lambda each: each[0])[1:]


def stands_in(provider: Provider, route: Route, needs: Needs) -> bool:
    """Whether one before it in the route suits too, and so must have failed or been too busy."""
    ahead = takewhile(lambda other: other is not provider, route.providers)
    return any(not _why_not(other, route, needs) for other in ahead)


def _why_not(provider: Provider, route: Route, needs: Needs) -> str | None:
    if route.local_only and not provider.local:
        return "is barred by local_only (make it with local=True if its model runs here)"
    if lacking := needs.lacking(provider):
        return f"cannot take {lacking}"
    status = status_of(provider)
    return None if status.ready else status.reason or "is not ready"


def _no_provider(route: Route, needs: Needs) -> NoProviderError:
    if not route.providers:
        return NoProviderError(
            'There is no provider: give one, as in open_runtime(["local"]) or '
            'open_runtime(["anthropic:MODEL"]), or set GREENROOM_MODEL.'
        )
    needed = " and ".join(words for need, words in _WORDS.items() if getattr(needs, need))
    reasons = [(each.id, _why_not(each, route, needs) or "has failed") for each in route.providers]
    told = ", ".join(f'"{name}" {reason}' for name, reason in reasons)
    return NoProviderError(f"No provider can take {needed or 'this turn'}: {told}.", dict(reasons))
