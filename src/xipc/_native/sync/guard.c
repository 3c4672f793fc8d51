/* The rescue thread. When a peer's socket hangs up, it fails the signals that depend on that peer
 * and holds their words at POISON. It takes neither the GIL nor a driver lock, because either
 * may be stuck behind the very stream wait that it has to release.
 *
 * Where streams cannot wait on a shared page, it also relays a cell to a word that they can. */
#include "sync/guard.h"
#include "core/clock.h"
#include "core/list.h"
#include "core/watch.h"
#include "sync/cell.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define HOLD_SHORTEST_NS 20000L
#define HOLD_LONGEST_NS 10000000L
#define RELAY_LONGEST_NS 1000000L

typedef struct Guard {
    PyObject_HEAD
    struct Guard *next, **link; /* link is NULL once the guard is in no list */
    PyObject *cell_object;
    Cell *cell;
    int fd, cause, writer_id;
    uint64_t until;
    _Atomic uint64_t *mirror;
} Guard;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static Guard *watching, *holding, *relaying;
static int epoll_fd = -1, nudge_fd = -1;

static void leave(Guard *guard) { LINK_OUT(guard); }

static void join(Guard **list, Guard *guard) {
    leave(guard);
    LINK_IN(list, guard);
}

static void fire(Guard *guard) {
    Cell *cell = guard->cell;
    int closed_in_time =
        guard->writer_id >= 0 && !atomic_load(&cell->shared->writers[guard->writer_id]);
    if (closed_in_time) {
        leave(guard);
        return;
    }
    cell_fail(cell, (unsigned)guard->cause);
    cell_interrupt(cell);
    join(&holding, guard);
}

static void fire_all_on(int fd) {
    /* The number may have been closed and reused since epoll reported it. */
    struct pollfd check = {fd, POLLRDHUP, 0};
    if (poll(&check, 1, 0) != 1 || !(check.revents & (POLLRDHUP | POLLHUP))) return;
    for (Guard *guard = watching, *next; guard; guard = next) {
        next = guard->next;
        if (guard->fd == fd) fire(guard);
    }
}

/* Returns whether a late stream write had lowered any word. */
static int hold(void) {
    int lowered = 0;
    for (Guard *guard = holding; guard; guard = guard->next)
        lowered |= atomic_exchange(guard->cell->word, POISON) != POISON;
    return lowered;
}

/* Returns whether any mirror rose. */
static int relay(void) {
    int rose = 0;
    for (Guard *guard = relaying, *next; guard; guard = next) {
        next = guard->next;
        uint64_t value = atomic_load(guard->cell->word);
        if (atomic_load(&guard->cell->shared->verdict)) value = POISON;
        if (value > atomic_load(guard->mirror)) {
            atomic_store(guard->mirror, value);
            rose = 1;
        }
        if (value >= guard->until) leave(guard);
    }
    return rose;
}

static void *rescue(void *unused) {
    struct timespec nap = {0, HOLD_SHORTEST_NS};
    for (int busy = 0;;) {
        struct pollfd any = {epoll_fd, POLLIN, 0};
        struct epoll_event events[16];
        ppoll(&any, 1, busy ? &nap : NULL, NULL);
        int count = epoll_wait(epoll_fd, events, 16, 0);
        pthread_mutex_lock(&mutex);
        for (int i = 0; i < count; i++) {
            eventfd_t ignored;
            if (events[i].data.fd == nudge_fd) eventfd_read(nudge_fd, &ignored);
            else fire_all_on(events[i].data.fd);
        }
        long longest = relaying ? RELAY_LONGEST_NS : HOLD_LONGEST_NS;
        if (hold() | relay() || count > 0) nap.tv_nsec = HOLD_SHORTEST_NS;
        else if (nap.tv_nsec < longest) nap.tv_nsec += nap.tv_nsec / 4;
        busy = holding || relaying;
        pthread_mutex_unlock(&mutex);
    }
    return NULL;
}

static void close_descriptors(void) {
    if (epoll_fd >= 0) close(epoll_fd);
    if (nudge_fd >= 0) close(nudge_fd);
    epoll_fd = nudge_fd = -1;
}

/* These two return 0 or an errno, and are called with the mutex held. */
static int start(void) {
    if (epoll_fd >= 0) return 0;
    epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    nudge_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    struct epoll_event event = {EPOLLIN, {.fd = nudge_fd}};
    int failed =
        epoll_fd < 0 || nudge_fd < 0 || epoll_ctl(epoll_fd, EPOLL_CTL_ADD, nudge_fd, &event);
    int error = failed ? errno : start_thread(rescue);
    if (error) close_descriptors();
    return error;
}

static int watch(Guard *guard) {
    /* Modifying re-arms, so a socket that has already hung up is reported again. */
    struct epoll_event event = {EPOLLRDHUP | EPOLLONESHOT, {.fd = guard->fd}};
    if (epoll_ctl(epoll_fd, EPOLL_CTL_MOD, guard->fd, &event) < 0 &&
        epoll_ctl(epoll_fd, EPOLL_CTL_ADD, guard->fd, &event) < 0)
        return errno;
    join(&watching, guard);
    return 0;
}

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

static void forget_in_child(void) {
    while (watching) leave(watching);
    while (holding) leave(holding);
    while (relaying) leave(relaying);
    close_descriptors();
    unlock();
}

int guard_setup(void) { return pthread_atfork(lock, unlock, forget_in_child); }

static PyObject *guard_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    static char *names[] = {"cell", "cause", "fd", "writer_id", "until", "mirror", NULL};
    PyObject *cell;
    void *mirror = NULL;
    int cause = 1, fd = -1, writer_id = -1;
    unsigned long long until = 0;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "O!|iiiKO&", names, cell_type, &cell, &cause,
                                     &fd, &writer_id, &until, as_address, &mirror))
        return NULL;
    if (cause < 1 || cause > 3 || writer_id >= MAX_WRITERS)
        return PyErr_Format(PyExc_ValueError, "bad cause %d or writer %d", cause, writer_id);
    Guard *self = (Guard *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->cell_object = Py_NewRef(cell);
    self->cell = cell_in(cell);
    self->fd = fd;
    self->cause = cause;
    self->writer_id = writer_id;
    self->until = until;
    self->mirror = mirror;

    lock();
    int error = start();
    if (fd < 0) {
        if (mirror) join(&relaying, self);
        else fire(self); /* even with no thread to hold it */
        if (!error) eventfd_write(nudge_fd, 1);
    } else if (!error) {
        error = watch(self);
    }
    unlock();
    if (!error) return (PyObject *)self;
    Py_DECREF((PyObject *)self);
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

static void guard_dealloc(PyObject *self) {
    lock();
    leave((Guard *)self);
    unlock();
    Py_XDECREF(((Guard *)self)->cell_object);
    free_instance(self);
}

DEFINE_TYPE(guard, Guard, .name = IN_EXT("Guard"), .new = guard_new, .dealloc = guard_dealloc);
