// What `opgen export` writes about each function of a library. The files beside this one are the
// adapter between such a function and the executor. Lists of slots and of words end with END.

enum { END = -1 };

// Each function gets its own copy of the checks, in which the compiler knows its tables.
#define FOLDED static inline __attribute__((always_inline))
#define RARE static __attribute__((cold, noinline))

// An axis has a fixed size, or else one of these.
enum { AXIS_DERIVED = -1 };            // It follows from the other arguments, by the plan.
#define AXIS_NAMED(at) (-2 - (at))     // It is the function's size with that position.

typedef struct {
  const char* name;
  int rank;
  const int64_t* axes;
} Parameter;

typedef struct {
  const char* name;
  uint8_t code, bits;  // DLPack's
} ElementType;

// A plan for the calls that pass its guards, or else the message that refuses them.
typedef struct {
  const int64_t* words;    // an `OpgenPlan`, in which the words of `fills` are missing
  int32_t word_count;
  int32_t testing_steps;   // after which the guards have run, and `cost` is known
  int32_t cost;            // a slot. It is 0 for the calls that the plan was tuned for.
  const int32_t* fills;    // pairs: a word, and the slot that has its value
  const int32_t* derived;  // the slot of each derived axis
  const int32_t* in_place; // pairs of an input and an output that may be the same memory
  const int32_t* kernels;  // the library's numbers for them
  const char* refusal;     // in which \1 stands for an int's slot of `derived`, and \2 a float's
} Candidate;

// A function, for one float type.
typedef struct {
  const ElementType* const* types;  // of each array
  const Candidate* candidates;      // Those that refuse come last.
  int candidate_count;
} Overload;

typedef struct {
  const char* name;
  int number;  // in the library
  int input_count, array_count;
  const Parameter* arrays;
  const Overload* overloads;
  int overload_count;
  // A plan's arguments, in this order: a seed, the attributes, the named sizes, one fact about the
  // machine, and for each of `bases`, the output that is the very same array.
  int seed_count, attribute_count, size_count;
  const char* const* size_names;
  const int32_t* bases;
  int most_slots;
} Function;

// One call. `key` has the arguments that follow the seed, and then the overload and the device.
typedef struct {
  const Function* function;
  const DLTensor* const* arrays;
  const Overload* overload;
  uint64_t* key;
  int key_words;
} Request;

static inline char* address_of(const DLTensor* array) {
  return (char*)((uintptr_t)array->data + array->byte_offset);
}

static inline uint64_t bits_of(double value) { return (Word){.real = value}.bits; }
