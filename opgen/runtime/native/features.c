// Finds the instruction sets that a value of -march uses and this processor lacks.
//
// It is compiled twice. With that -march and OPGEN_NEEDS it is a table, which holds no instruction
// and so loads anywhere. For the oldest processors of the family it is the function that reads one.
// The table has the sets that a compiler uses unasked. Virtual machines often hide the others.

#include <stdint.h>

typedef struct {
  const char* name;
  uint32_t leaf, subleaf, word;  // of CPUID; on Arm, `word` is 0 for AT_HWCAP and 1 for AT_HWCAP2
  uint64_t bits;                 // of which one must be set there
  uint32_t state;                // the bits of XCR0 for the registers that the system must save
} Need;

#ifdef OPGEN_NEEDS

enum { EAX, EBX, ECX, EDX };
enum { YMM = 0x6, ZMM = 0xe6, APX = 1 << 19 };
#define EXTENDED 0x80000001

// A compiler defines a set's macro as 1, which makes this a row with a name. Any other has "".
#define TEXT(macro) #macro
#define NAME(macro, name) (sizeof TEXT(macro) == sizeof "1" ? name : "")
#define X86(set, leaf, subleaf, word, bit, state) \
  {NAME(__##set##__, #set), leaf, subleaf, word, 1ull << bit, state}
#define ARM(set, word, bit) {NAME(__ARM_FEATURE_##set, #set), 0, 0, word, 1ull << bit, 0}

const Need opgen_needs[] = {
#ifdef __x86_64__
    X86(SSE3, 1, 0, ECX, 0, 0),
    X86(SSSE3, 1, 0, ECX, 9, 0),
    X86(FMA, 1, 0, ECX, 12, YMM),
    X86(SSE4_1, 1, 0, ECX, 19, 0),
    X86(SSE4_2, 1, 0, ECX, 20, 0),
    X86(MOVBE, 1, 0, ECX, 22, 0),
    X86(POPCNT, 1, 0, ECX, 23, 0),
    X86(AVX, 1, 0, ECX, 28, YMM),
    X86(F16C, 1, 0, ECX, 29, YMM),
    X86(BMI, 7, 0, EBX, 3, 0),
    X86(AVX2, 7, 0, EBX, 5, YMM),
    X86(BMI2, 7, 0, EBX, 8, 0),
    X86(AVX512F, 7, 0, EBX, 16, ZMM),
    X86(AVX512DQ, 7, 0, EBX, 17, ZMM),
    X86(AVX512IFMA, 7, 0, EBX, 21, ZMM),
    X86(AVX512PF, 7, 0, EBX, 26, ZMM),
    X86(AVX512ER, 7, 0, EBX, 27, ZMM),
    X86(AVX512CD, 7, 0, EBX, 28, ZMM),
    X86(AVX512BW, 7, 0, EBX, 30, ZMM),
    X86(AVX512VL, 7, 0, EBX, 31, ZMM),
    X86(AVX512VBMI, 7, 0, ECX, 1, ZMM),
    X86(AVX512VBMI2, 7, 0, ECX, 6, ZMM),
    X86(GFNI, 7, 0, ECX, 8, 0),
    X86(AVX512VNNI, 7, 0, ECX, 11, ZMM),
    X86(AVX512BITALG, 7, 0, ECX, 12, ZMM),
    X86(AVX512VPOPCNTDQ, 7, 0, ECX, 14, ZMM),
    X86(AVX512FP16, 7, 0, EDX, 23, ZMM),
    X86(AVXVNNI, 7, 1, EAX, 4, YMM),
    X86(AVX512BF16, 7, 1, EAX, 5, ZMM),
    X86(AVXIFMA, 7, 1, EAX, 23, YMM),
    X86(AVXVNNIINT8, 7, 1, EDX, 4, YMM),
    X86(AVXNECONVERT, 7, 1, EDX, 5, YMM),
    X86(AVXVNNIINT16, 7, 1, EDX, 10, YMM),
    X86(APX_F, 7, 1, EDX, 21, APX),
    {NAME(__AVX10_2__, "AVX10_2"), 0x24, 0, EBX, 0xfe, ZMM},  // a version number of at least 2
    X86(LZCNT, EXTENDED, 0, ECX, 5, 0),
    X86(SSE4A, EXTENDED, 0, ECX, 6, 0),
    X86(XOP, EXTENDED, 0, ECX, 11, YMM),
    X86(FMA4, EXTENDED, 0, ECX, 16, YMM),
    X86(TBM, EXTENDED, 0, ECX, 21, 0),
#else
    ARM(CRC32, 0, 7),
    ARM(ATOMICS, 0, 8),
    ARM(FP16_SCALAR_ARITHMETIC, 0, 9),
    ARM(FP16_VECTOR_ARITHMETIC, 0, 10),
    ARM(QRDMX, 0, 12),
    ARM(COMPLEX, 0, 14),
    ARM(RCPC, 0, 15),
    ARM(SHA3, 0, 17),
    ARM(DOTPROD, 0, 20),
    ARM(SVE, 0, 22),
    ARM(FP16_FML, 0, 23),
    ARM(SVE2, 1, 1),
    ARM(FRINT, 1, 8),
    ARM(MATMUL_INT8, 1, 13),
    ARM(BF16_VECTOR_ARITHMETIC, 1, 14),
    ARM(CSSC, 1, 34),
    ARM(MOPS, 1, 43),
#endif
    {0},
};

#else

#ifdef __x86_64__
#include <cpuid.h>

static int has(const Need* need) {
  unsigned words[4], state = 0;
  __get_cpuid(1, words, words + 1, words + 2, words + 3);
  if (words[2] & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(state) : "c"(0) : "edx");
  return __get_cpuid_count(need->leaf, need->subleaf, words, words + 1, words + 2, words + 3) &&
         (words[need->word] & need->bits) && (state & need->state) == need->state;
}
#else
#include <sys/auxv.h>

static int has(const Need* need) {
  return (getauxval(need->word ? AT_HWCAP2 : AT_HWCAP) & need->bits) != 0;
}
#endif

// The name of the set that is lacking after `skip` others, or NULL.
const char* opgen_lacking(const Need* needs, int skip) {
  for (; needs->name; needs++) {
    if (*needs->name && !has(needs) && skip-- == 0) return needs->name;
  }
  return 0;
}

#endif
