"""What `kernel`, `lengthscale` and `standardize` mean for the geometry."""

from dataclasses import replace

import numpy as np

from gpucg.fitting.descent import Freedom
from gpucg.fitting.geometry import Geometry, centre_and_scale, fences
from gpucg.fitting.lengthscales import Search, learn
from gpucg.fitting.neighbourhoods import Sample
from gpucg.fitting.settings import Settings
from gpucg.operators.inputs import checked_lengthscale, find_profile
from gpucg_kernels.arrays import namespace
from gpucg_kernels.formulas import LINEAR, PROFILES, Profile, is_radial


def choose_geometry(
    settings: Settings, everything: Sample, own: Sample, search: Search
) -> tuple[Profile, Geometry, float | None]:
    """`everything` gives the means and deviations. Only the targets of `own` may be looked at.

    Also returns the ridge, relative to k(x, x), that was learned with the length scales.
    """
    xp, features = namespace(own.x), own.x.shape[1]
    auto = settings.kernel == "auto"
    families = list(PROFILES.values()) if auto else [find_profile(settings.kernel, settings.degree, settings.coef0)]
    given = None if isinstance(settings.lengthscale, str) else checked_lengthscale(settings.lengthscale, features)
    centre, spread = centre_and_scale(everything.x, everything.weight)
    scale = spread if settings.standardize else np.ones(features)
    if not is_radial(families[0]):
        typical = np.full(features, 1.0 if families[0] == LINEAR else np.linalg.norm(spread / scale))
        return families[0], Geometry(centre * settings.standardize, scale, typical if given is None else given), None
    # A radial kernel does not notice the centring, but float32 does.
    if given is not None and not auto:
        return families[0], Geometry(centre, scale, given), None

    freedom: Freedom | None
    if given is not None:
        freedom, units = None, [given * scale / spread]
    elif settings.lengthscale == "shared":
        freedom, units = Freedom.SHARED, [scale / spread]
    else:
        freedom = Freedom.FULL if settings.lengthscale == "auto" and settings.standardize else Freedom.PER_FEATURE
        # Standardising is not always right: pixels, for one, are best left in their common unit.
        units = [np.ones(features), 1 / spread][: 1 + (np.ptp(np.log(spread)) > 1)]
    standard = (xp.clip(own.x, *fences(own.x)) - xp.asarray(centre)) / xp.asarray(spread)
    profile, guess = learn(families, replace(own, x=standard), units, freedom, search)
    geometry = guess.geometry(centre, scale)
    if given is not None:
        return profile, replace(geometry, lengthscale=given), None
    return profile, replace(geometry, lengthscale=geometry.lengthscale * spread / scale), guess.ridge
