#include "nearest_rotation/nearest_rotation.h"
