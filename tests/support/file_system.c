// Preloaded into a process, this makes its file system behave as those of clusters do.
// file_system.rs sets the variables.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(function) ((__typeof__(&function))dlsym(RTLD_NEXT, #function))

static atomic_long stats;

static int refuse(int error) {
  errno = error;
  return -1;
}

static bool is_named(const char *variable, const char *path) {
  const char *part = getenv(variable);
  return part && path && strstr(path, part);
}

int rename(const char *from, const char *to) {
  struct stat found;
  if (is_named("FS_KILL_AT_RENAME", to)) _exit(137);
  if (is_named("FS_FAIL_RENAME", to)) return refuse(EIO);
  if (getenv("FS_NO_FOLDER_RENAME") && stat(from, &found) == 0 && S_ISDIR(found.st_mode)) {
    return refuse(ENOTSUP);
  }
  return REAL(rename)(from, to);
}

int fsync(int file) {
  struct stat found;
  if (getenv("FS_NO_FOLDER_SYNC") && fstat(file, &found) == 0 && S_ISDIR(found.st_mode)) {
    return refuse(EINVAL);
  }
  char link[32], path[4096] = "";
  snprintf(link, sizeof link, "/proc/self/fd/%d", file);
  if (readlink(link, path, sizeof path - 1) > 0 && is_named("FS_FAIL_SYNC", path)) return refuse(EIO);
  return REAL(fsync)(file);
}

int flock(int file, int operation) {
  return getenv("FS_NO_LOCKS") ? refuse(ENOSYS) : REAL(flock)(file, operation);
}

int statx(int folder, const char *restrict path, int flags, unsigned mask, struct statx *restrict out) {
  // Rust probes this call with a null path, which the declaration promises never to be.
  const char *volatile given = path;
  stats++;
  if (is_named("FS_FAIL_STAT", given)) return refuse(EIO);
  return REAL(statx)(folder, path, flags, mask, out);
}

__attribute__((destructor)) static void report(void) {
  if (getenv("FS_COUNT_STATS")) fprintf(stderr, "stats: %ld\n", (long)stats);
}
