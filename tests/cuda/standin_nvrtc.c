// A libnvrtc whose cubins the stand-in driver runs. standin.py builds it, and preloads it, since
// cuda.bindings takes a library that is already loaded before any other.
//
// The real NVRTC does all the work, and so its errors show. For the stand-in's architecture it
// compiles for sm_90, and the cubin is then replaced by what the stand-in nvcc makes of the text.
// This is C, so that no C++ library is preloaded with it.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <pthread.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { standin_arch = 99, compilation_error = 6, internal_error = 11 };

typedef struct {
  char* data;
  size_t size;
} Bytes;

typedef struct {
  void* real;
  char* text;
  Bytes cubin, log;  // Where `data` is null, the real program has the answer.
} Program;

static void* real_library;

static void load(void) {
  const char* path = getenv("OPGEN_STANDIN_NVRTC");
  if (!path || !(real_library = dlopen(path, RTLD_NOW))) {
    fprintf(stderr, "stand-in NVRTC: cannot load OPGEN_STANDIN_NVRTC\n");
    abort();
  }
  // The wheels of CUDA 13.0 do not find the built-ins that lie beside them.
  char pattern[4096];
  snprintf(pattern, sizeof pattern, "%.*s/libnvrtc-builtins.so.*", (int)(strrchr(path, '/') - path), path);
  glob_t found;
  if (glob(pattern, 0, NULL, &found) == 0) dlopen(found.gl_pathv[0], RTLD_NOW);
  globfree(&found);
}

static void* real(const char* name) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, load);
  return dlsym(real_library, name);
}

// The real function that has the name and the type of this one.
#define REAL(name) ((__typeof__(&name))real(#name))

// Read and remove a file. A NUL follows the data.
static Bytes take(const char* path) {
  Bytes bytes = {NULL, 0};
  FILE* file = fopen(path, "rbe");
  if (!file) return bytes;
  fseek(file, 0, SEEK_END);
  const long size = ftell(file);
  rewind(file);
  bytes.data = calloc(size + 1, 1);
  bytes.size = fread(bytes.data, 1, size, file);
  fclose(file);
  unlink(path);
  return bytes;
}

static int build_for_host(Program* program) {
  char folder[] = P_tmpdir "/standin-XXXXXX", source[64], cubin[64], log[64], nvcc[4096];
  if (!mkdtemp(folder)) return internal_error;
  sprintf(source, "%s/kernel.cu", folder);
  sprintf(cubin, "%s/kernel.cubin", folder);
  sprintf(log, "%s/log", folder);
  FILE* file = fopen(source, "we");
  fputs(program->text, file);
  fclose(file);

  Dl_info self;
  dladdr(&real_library, &self);
  const int length = strrchr(self.dli_fname, '/') - self.dli_fname;
  snprintf(nvcc, sizeof nvcc, "%.*s/../bin/nvcc", length, self.dli_fname);
  char* arguments[] = {nvcc, "-arch=sm_99", source, NULL};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log, O_WRONLY | O_CREAT, 0600);
  pid_t child;
  if (posix_spawn(&child, nvcc, &actions, NULL, arguments, environ) == 0) {
    TEMP_FAILURE_RETRY(waitpid(child, NULL, 0));
  }
  posix_spawn_file_actions_destroy(&actions);

  program->cubin = take(cubin);
  program->log = take(log);
  ++program->log.size;
  unlink(source);
  rmdir(folder);
  return program->cubin.data ? 0 : compilation_error;
}

int nvrtcVersion(int* major, int* minor) { return REAL(nvrtcVersion)(major, minor); }
const char* nvrtcGetErrorString(int status) { return REAL(nvrtcGetErrorString)(status); }

int nvrtcGetNumSupportedArchs(int* count) {
  const int status = REAL(nvrtcGetNumSupportedArchs)(count);
  ++*count;
  return status;
}

int nvrtcGetSupportedArchs(int* archs) {
  int at;
  REAL(nvrtcGetNumSupportedArchs)(&at);
  const int status = REAL(nvrtcGetSupportedArchs)(archs);
  for (; at > 0 && archs[at - 1] > standin_arch; --at) archs[at] = archs[at - 1];
  archs[at] = standin_arch;
  return status;
}

int nvrtcCreateProgram(void** result, const char* text, const char* name, int count,
                       const char** headers, const char** names) {
  Program* program = *result = calloc(1, sizeof(Program));
  program->text = strdup(text);
  return REAL(nvrtcCreateProgram)(&program->real, text, name, count, headers, names);
}

int nvrtcDestroyProgram(void** handle) {
  Program* program = *handle;
  const int status = REAL(nvrtcDestroyProgram)(&program->real);
  free(program->text);
  free(program->cubin.data);
  free(program->log.data);
  free(program);
  *handle = NULL;
  return status;
}

int nvrtcCompileProgram(Program* program, int count, const char** options) {
  const char* changed[count + 1];
  int for_standin = 0;
  for (int i = 0; i < count; ++i) {
    const int matches = strcmp(options[i], "-arch=sm_99") == 0;
    changed[i] = matches || !strcmp(options[i], "-arch=compute_99") ? "-arch=sm_90" : options[i];
    for_standin |= matches;
  }
  const int status = REAL(nvrtcCompileProgram)(program->real, count, changed);
  return status || !for_standin ? status : build_for_host(program);
}

#define PRODUCT(name, own)                                                  \
  int nvrtcGet##name##Size(Program* program, size_t* size) {                \
    const Bytes bytes = own;                                                \
    if (!bytes.data) return REAL(nvrtcGet##name##Size)(program->real, size); \
    *size = bytes.size;                                                     \
    return 0;                                                               \
  }                                                                         \
  int nvrtcGet##name(Program* program, char* to) {                          \
    const Bytes bytes = own;                                                \
    if (!bytes.data) return REAL(nvrtcGet##name)(program->real, to);        \
    memcpy(to, bytes.data, bytes.size);                                     \
    return 0;                                                               \
  }
PRODUCT(CUBIN, program->cubin)
PRODUCT(ProgramLog, program->log)
PRODUCT(PTX, {0})
