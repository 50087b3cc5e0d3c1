// Elementary functions of Real, within 4 ULP, with NumPy's results at special values.
// The common ones are free of branches, so that the compiler merges, hoists and drops them.
#ifndef OPGEN_MATH_H
#define OPGEN_MATH_H

#include "division.h"
#include "error_function.h"
#include "exponentials.h"
#include "hyperbolic.h"
#include "logarithms.h"
#include "trigonometry.h"

#endif
