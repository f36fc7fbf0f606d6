#include "skinning/kinematics/kinematics.h"
