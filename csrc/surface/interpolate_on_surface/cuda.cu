#include "surface/interpolate_on_surface/kernels.h"
