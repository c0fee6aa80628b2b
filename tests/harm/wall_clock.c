/* Preloaded, it sets a process's wall clock a day ahead for as long as the file $AHEAD_WHILE exists. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <semaphore.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { DAY = 86400 };

int clock_gettime(clockid_t clock, struct timespec *now)
{
    static int (*real)(clockid_t, struct timespec *);
    if (!real)
        real = dlsym(RTLD_NEXT, "clock_gettime");
    int result = real(clock, now), error = errno;
    if (clock == CLOCK_REALTIME && access(getenv("AHEAD_WHILE"), F_OK) == 0)
        now->tv_sec += DAY;
    errno = error;
    return result;
}

/* Python 3.10, and any later one built for a glibc before 2.30, times its locks on the wall clock. This
   makes every Python do so. The kernel's clock is not ahead, so a wait is as if set back in its course. */
int sem_clockwait(sem_t *semaphore, clockid_t clock, const struct timespec *deadline)
{
    struct timespec now, wall;
    clock_gettime(clock, &now);
    clock_gettime(CLOCK_REALTIME, &wall);
    long long end = (wall.tv_sec + deadline->tv_sec - now.tv_sec) * 1000000000LL + wall.tv_nsec +
                    deadline->tv_nsec - now.tv_nsec;
    return sem_timedwait(semaphore, &(struct timespec){end / 1000000000, end % 1000000000});
}
