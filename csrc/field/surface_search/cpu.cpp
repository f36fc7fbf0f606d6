#include "field/surface_search/following.h"
#include "field/surface_search/steep_pairs.h"
