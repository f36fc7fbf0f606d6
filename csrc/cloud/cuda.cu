#include "cloud/kernels.h"
