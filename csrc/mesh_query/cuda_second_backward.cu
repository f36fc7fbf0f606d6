#include "mesh_query/second_backward.h"
