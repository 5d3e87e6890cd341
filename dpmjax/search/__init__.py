"""One module for each way to search, and the methods that name them. Pure JAX."""

from dpmjax.search.cf import Descent, search_cf
from dpmjax.search.cf_bounds import search_cf_bounds
from dpmjax.search.exact import rescore_exact, search_exact
from dpmjax.search.methods import METHODS, Method, StarMethod
from dpmjax.search.placements import Placements, Query
from dpmjax.search.roots import plan_roots
from dpmjax.search.stars.bank import pack_star
from dpmjax.search.stars.cascade import search_cascade_bounds, search_cascade_pca
from dpmjax.search.stars.dtbb import search_dtbb, search_dtbb_bounds
from dpmjax.search.stars.exact import rescore_star, search_star_exact
from dpmjax.search.stars.sites import plan_sites

__all__ = [
    "METHODS",
    "Descent",
    "Method",
    "Placements",
    "Query",
    "StarMethod",
    "pack_star",
    "plan_roots",
    "plan_sites",
    "rescore_exact",
    "rescore_star",
    "search_cascade_bounds",
    "search_cascade_pca",
    "search_cf",
    "search_cf_bounds",
    "search_dtbb",
    "search_dtbb_bounds",
    "search_exact",
    "search_star_exact",
]
