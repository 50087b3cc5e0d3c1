// The message of a thread's last failure.

#include <stdarg.h>
#include <stdio.h>

static _Thread_local char last_error[512];

const char* opgen_error(void) { return last_error; }

// Returns `status`, having noted the message.
__attribute__((format(printf, 2, 3))) static int fail(int status, const char* format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(last_error, sizeof last_error, format, values);
  va_end(values);
  return status;
}
