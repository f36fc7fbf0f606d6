#include "interpolate_on_surface/kernels.h"
