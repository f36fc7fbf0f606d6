#include "marching_cubes/marching_cubes.h"
