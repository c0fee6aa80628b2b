/* The one file that is compiled. Seen whole, the usual path of a hook becomes one straight function. */
#include "arguments.c"
#include "hook.c"
#include "module.c"
#include "records.c"
#include "sites.c"
#include "tickets.c"
#include "torch_calls.c"
#include "writer.c"
