#include "field/marching_cubes/marching_cubes.h"
