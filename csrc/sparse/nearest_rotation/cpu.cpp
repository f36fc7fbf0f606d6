#include "sparse/nearest_rotation/nearest_rotation.h"
