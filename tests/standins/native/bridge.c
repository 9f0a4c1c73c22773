#include "bridge.h"

/* Both vendors use these numbers. */
enum { DEINITIALIZED = 4, UNKNOWN = 999 };

typedef void (*handler_t)(const char *name, const uint64_t *arguments, int count, int *status);

static _Atomic(handler_t) handler;

void standin_attach(handler_t python_side) { handler = python_side; }

#ifndef _WIN32 /* A DLL cannot leave a symbol to its host, so on Windows the test attaches the handler. */
/* The host process supplies these. They are in Python's stable ABI or have not changed in Python 3. */
int Py_IsInitialized(void);
int PyGILState_Ensure(void);
void PyGILState_Release(int state);
int PyRun_SimpleStringFlags(const char *source, void *flags);

static void bootstrap(void) {
    int state = PyGILState_Ensure();
    PyRun_SimpleStringFlags(
        "exec(__import__('pathlib').Path(__import__('os').environ['STANDIN_BOOTSTRAP']).read_bytes(),"
        "     {'__name__': '__main__', 'VENDOR': '" VENDOR "'})",
        0);
    PyGILState_Release(state);
}
#endif

int standin_forward(const char *name, const uint64_t *arguments, int count) {
    /* ctypes swallows a callback's exception, so a call has failed until Python says otherwise. */
    int status = UNKNOWN;
#ifndef _WIN32
    if (!Py_IsInitialized()) return DEINITIALIZED;
    if (!handler) bootstrap();
#endif
    handler_t python_side = handler;
    if (python_side) python_side(name, arguments, count, &status);
    return status;
}
