// Runs a plan's steps: the expressions of its attributes, and its guards.
// Each instruction gives the bits that ir/evaluate.py gives, and none of them can trap.

#include <math.h>

#define UNARY_LIBRARY(X)                                                                        \
  X(exp) X(exp2) X(expm1) X(log) X(log2) X(log1p) X(sin) X(cos) X(tan) X(asin) X(acos) X(atan) \
  X(sinh) X(cosh) X(tanh) X(asinh) X(acosh) X(atanh) X(erf) X(erfc)
#define BINARY_LIBRARY(X) X(atan2) X(hypot) X(pow)
#define NAMED(function) CALL_##function,

// In the order of INSTRUCTIONS in plan/host.py. Bools are the ints 0 and 1.
enum {
  UNARY_LIBRARY(NAMED) BINARY_LIBRARY(NAMED)
  ADD, SUBTRACT, MULTIPLY, DIVIDE, FLOOR_DIVIDE, REMAINDER, NEGATIVE, SQUARE, CUBE, MINIMUM,
  MAXIMUM, CLIP, ABS, SIGN, FLOOR, CEIL, RINT, TRUNC, COPYSIGN, SQRT, RSQRT, XLOGY, SIGMOID,
  SIGMOID_SLOPE, LOGADDEXP, ROUND, THRESHOLD_UP, THRESHOLD_DOWN, THRESHOLD_EXACT,
  LESS, LESS_EQUAL, GREATER, GREATER_EQUAL, EQUAL, NOT_EQUAL, ISNAN, ISINF, ISFINITE, TO_BOOL,
  SATURATE, NARROW, TO_BITS,
  INT_ADD, INT_SUBTRACT, INT_MULTIPLY, INT_FLOOR_DIVIDE, INT_REMAINDER, INT_NEGATIVE, INT_MINIMUM,
  INT_MAXIMUM, INT_CLIP, INT_ABS, INT_SIGN, INT_LESS, INT_LESS_EQUAL, INT_GREATER,
  INT_GREATER_EQUAL, INT_EQUAL, INT_NOT_EQUAL, INT_BITWISE_AND, INT_BITWISE_OR, INT_INVERT,
  INT_LOGICAL_NOT, INT_TO_BOOL, INT_TO_REAL, INT_LEFT_SHIFT, INT_RIGHT_SHIFT, INT_BITWISE_XOR,
  FROM_BITS, BIT_LENGTH,
  WHERE, CONSTANT, GUARD,
  SIZE_ADD, SIZE_SUBTRACT, SIZE_MULTIPLY,  // These refuse a call rather than wrap around.
};

typedef union {
  uint64_t bits;
  int64_t integer;
  double real;
  float narrow;
  uint32_t narrow_bits;
} Word;

static double c_library(int instruction, double x, double y) {
#define UNARY(function) case CALL_##function: return function(x);
#define BINARY(function) case CALL_##function: return function(x, y);
  switch (instruction) { UNARY_LIBRARY(UNARY) BINARY_LIBRARY(BINARY) }
  return NAN;
}

// Unlike fmin and fmax, these pass a NaN on.
#define LESSER(a, b) ((a) < (b) || (a) != (a) ? (a) : (b))
#define LARGER(a, b) ((a) > (b) || (a) != (a) ? (a) : (b))

// As in Python, the quotient rounds down and the remainder has the sign of the divisor.
static double real_remainder(double x, double y) {
  double rest = fmod(x, y);
  if (rest == 0) return copysign(0, y);
  return (rest < 0) != (y < 0) ? rest + y : rest;
}

static double real_quotient(double x, double y) {
  if (y == 0) return x / y;
  double rest = fmod(x, y), quotient = (x - rest) / y - (rest != 0 && (rest < 0) != (y < 0));
  if (quotient == 0) return copysign(0, x / y);
  return floor(quotient) + (quotient - floor(quotient) > 0.5);
}

// Rounds to the float format that has so many digits, and whose numbers stay below 2^limit.
static double round_to_format(double x, int digits, int limit) {
  if (x == 0 || !isfinite(x)) return x;
  int last_place = LARGER(ilogb(x), 2 - limit) + 1 - digits;
  double rounded = ldexp(rint(ldexp(x, -last_place)), last_place);
  return fabs(rounded) < ldexp(1, limit) ? rounded : copysign(INFINITY, x);
}

// The rows of ir/formats.py, and then its other names.
static const struct { int exponent_bits, mantissa_bits, highest, overflow, nan; } FORMATS[] = {
    {5, 10, 0x7bff, 0x7c00, 0x7e00}, {8, 7, 0x7f7f, 0x7f80, 0x7fc0}, {4, 3, 0x7e, 0x7e, 0x7f},
    {5, 2, 0x7b, 0x7b, 0x7e},        {2, 1, 0x7, 0x7, 0},
};
enum { POWERS_OF_TWO = sizeof FORMATS / sizeof *FORMATS, SINGLE_FORMAT, DOUBLE_FORMAT };

static int64_t float_to_bits(double x, int64_t format) {
  if (format == DOUBLE_FORMAT) return (Word){.real = x}.integer;
  if (format == SINGLE_FORMAT) return (Word){.narrow = (float)x}.narrow_bits;
  if (format == POWERS_OF_TWO) {
    double size = fmin(fmax(x, 0x1p-127), 0x1p127);
    return x >= 0 ? ilogb(size) + 127 + (size >= ldexp(1.5, ilogb(size))) : 0xff;
  }
  int exponent_bits = FORMATS[format].exponent_bits, digits = FORMATS[format].mantissa_bits;
  int least = 2 - (1 << (exponent_bits - 1)), sign = !!signbit(x) << (exponent_bits + digits);
  if (isnan(x)) return FORMATS[format].nan ? sign | FORMATS[format].nan : 0;
  double size = fmin(fabs(x), 0x1p128);
  int exponent = ilogb(fmax(size, ldexp(1, least)));
  int code = (int)rint(ldexp(size, digits - exponent)) + ((exponent - least) << digits);
  return sign | LESSER(code, FORMATS[format].overflow);
}

static double float_from_bits(Word word, int64_t format) {
  if (format == DOUBLE_FORMAT) return word.real;
  if (format == SINGLE_FORMAT) return (Word){.narrow_bits = (uint32_t)word.bits}.narrow;
  if (format == POWERS_OF_TWO)
    return (word.bits & 0xff) == 0xff ? NAN : ldexp(0x1p-127, word.bits & 0xff);
  int exponent_bits = FORMATS[format].exponent_bits, digits = FORMATS[format].mantissa_bits;
  int least = 2 - (1 << (exponent_bits - 1)), sign = 1 << (exponent_bits + digits);
  int code = word.bits & (sign - 1), binade = LARGER(code >> digits, 1) - 1;
  double size = ldexp(code - (binade << digits), binade + least - digits);
  if (code > FORMATS[format].highest)
    size = code == FORMATS[format].highest + 1 && code != FORMATS[format].nan ? INFINITY : NAN;
  return copysign(size, word.bits & sign ? -1 : 1);
}

// A value on the grid of the draws that compares with every draw as `x` does.
static double threshold(int instruction, double x) {
  if (isnan(x)) return x;
  double scaled = (x < -1 ? -1 : x > 2 ? 2 : x) * 0x1p24;
  if (instruction == THRESHOLD_EXACT) return scaled == floor(scaled) ? scaled * 0x1p-24 : -1;
  return (int64_t)(instruction == THRESHOLD_UP ? ceil(scaled) : floor(scaled)) * 0x1p-24;
}

static inline Word compute(int instruction, Word a, Word b, Word c, OpgenMath math) {
#define REAL(value) return (Word){.real = (value)}
#define INT(value) return (Word){.integer = (value)}
  double x = a.real, y = b.real, small;
  int64_t i = a.integer, j = b.integer, k = c.integer, rest;
  switch (instruction) {
    case ADD: REAL(x + y);
    case SUBTRACT: REAL(x - y);
    case MULTIPLY: REAL(x * y);
    case DIVIDE: REAL(x / y);
    case FLOOR_DIVIDE: REAL(real_quotient(x, y));
    case REMAINDER: REAL(real_remainder(x, y));
    case NEGATIVE: REAL(-x);
    case SQUARE: REAL(x * x);
    case CUBE: REAL(x * x * x);
    case MINIMUM: REAL(LESSER(x, y));
    case MAXIMUM: REAL(LARGER(x, y));
    case CLIP: x = LARGER(x, y); REAL(LESSER(x, c.real));
    case ABS: REAL(fabs(x));
    case SIGN: REAL(isnan(x) ? x : (x > 0) - (x < 0));
    case FLOOR: REAL(floor(x));
    case CEIL: REAL(ceil(x));
    case RINT: REAL(rint(x));
    case TRUNC: REAL(trunc(x));
    case COPYSIGN: REAL(copysign(x, y));
    case SQRT: REAL(sqrt(x));
    case RSQRT: REAL(1 / sqrt(x));
    case CALL_pow: REAL(math(CALL_pow, y == 0.5 && (x == 0 || isinf(x)) ? fabs(x) : x, y));
    case XLOGY: REAL(x == 0 && !isnan(y) ? 0 : x * math(CALL_log, y, 0));
    case SIGMOID: small = math(CALL_exp, -fabs(x), 0); REAL((x > 0 ? 1 : small) / (1 + small));
    case SIGMOID_SLOPE:
      small = math(CALL_exp, -fabs(x), 0);
      REAL(small / ((1 + small) * (1 + small)));
    case LOGADDEXP:
      if (x == y || isnan(x - y)) REAL(x == y ? x + M_LN2 : x - y);
      REAL(LARGER(x, y) + log1p(exp(-fabs(x - y))));
    case ROUND: REAL(round_to_format(x, (int)j, (int)k));
    case THRESHOLD_UP: case THRESHOLD_DOWN: case THRESHOLD_EXACT: REAL(threshold(instruction, x));
    case LESS: INT(x < y);
    case LESS_EQUAL: INT(x <= y);
    case GREATER: INT(x > y);
    case GREATER_EQUAL: INT(x >= y);
    case EQUAL: INT(x == y);
    case NOT_EQUAL: INT(x != y);
    case ISNAN: INT(isnan(x) != 0);
    case ISINF: INT(isinf(x) != 0);
    case ISFINITE: INT(isfinite(x) != 0);
    case TO_BOOL: INT(x != 0);
    case SATURATE: INT(isnan(x) ? 0 : x <= (double)j ? j : x >= (double)k ? k : (int64_t)x);
    case NARROW: a.bits = 0; a.narrow = (float)x; return a;  // a float32 kernel's argument
    case TO_BITS: INT(float_to_bits(x, j));
    case INT_ADD: INT(a.bits + b.bits);
    case INT_SUBTRACT: INT(a.bits - b.bits);
    case INT_MULTIPLY: INT(a.bits * b.bits);
    case INT_FLOOR_DIVIDE:
      if (j == 0 || j == -1) INT(a.bits * b.bits);
      INT(i / j - (i % j != 0 && (i < 0) != (j < 0)));
    case INT_REMAINDER:
      rest = j == 0 || j == -1 ? 0 : i % j;
      INT(rest != 0 && (rest < 0) != (j < 0) ? rest + j : rest);
    case INT_NEGATIVE: INT(-a.bits);
    case INT_MINIMUM: INT(i < j ? i : j);
    case INT_MAXIMUM: INT(i > j ? i : j);
    case INT_CLIP: i = i > j ? i : j; INT(i < k ? i : k);
    case INT_ABS: INT(i < 0 ? -a.bits : a.bits);
    case INT_SIGN: INT((i > 0) - (i < 0));
    case INT_LESS: INT(i < j);
    case INT_LESS_EQUAL: INT(i <= j);
    case INT_GREATER: INT(i > j);
    case INT_GREATER_EQUAL: INT(i >= j);
    case INT_EQUAL: INT(i == j);
    case INT_NOT_EQUAL: INT(i != j);
    case INT_BITWISE_AND: INT(i & j);
    case INT_BITWISE_OR: INT(i | j);
    case INT_INVERT: INT(~i);
    case INT_LOGICAL_NOT: INT(!i);
    case INT_TO_BOOL: INT(i != 0);
    case INT_TO_REAL: REAL((double)i);
    case INT_LEFT_SHIFT: INT(b.bits < 64 ? a.bits << j : 0);
    case INT_RIGHT_SHIFT: INT(i >> (b.bits < 64 ? j : 63));
    case INT_BITWISE_XOR: INT(i ^ j);
    case FROM_BITS: REAL(float_from_bits(a, j));
    case BIT_LENGTH: INT(i ? 64 - __builtin_clzll(i < 0 ? -a.bits : a.bits) : 0);
    case WHERE: return i ? b : c;
    default: REAL(math(instruction, x, y));
  }
}

static inline bool overflows(int instruction, int64_t i, int64_t j, int64_t* result) {
  if (instruction == SIZE_MULTIPLY) return __builtin_mul_overflow(i, j, result);
  if (instruction == SIZE_ADD) return __builtin_add_overflow(i, j, result);
  return __builtin_sub_overflow(i, j, result);
}

// `opgen_evaluate`, for the first `count` steps.
static bool evaluate_first(const OpgenPlan* plan, int64_t count, uint64_t* slots, OpgenMath math) {
  uint64_t* results = slots + plan->buffer_count + plan->argument_count;
  const OpgenStep* steps = steps_of(plan);
  if (!math) math = c_library;
  for (int64_t index = 0; index < count; index++) {
    const int64_t* operands = steps[index].operands;
    int instruction = (int)steps[index].instruction;
    if (instruction == CONSTANT) {
      results[index] = operands[0];
    } else if (instruction == GUARD) {
      if (slots[operands[0]] != (uint64_t)operands[1]) return false;
    } else if (instruction > GUARD) {
      int64_t* result = (int64_t*)results + index;
      if (overflows(instruction, slots[operands[0]], slots[operands[1]], result)) return false;
    } else {
      Word a = {slots[operands[0]]}, b = {slots[operands[1]]}, c = {slots[operands[2]]};
      results[index] = compute(instruction, a, b, c, math).bits;
    }
  }
  return true;
}

bool opgen_evaluate(const OpgenPlan* plan, uint64_t* slots, OpgenMath math) {
  return evaluate_first(plan, plan->step_count, slots, math);
}
