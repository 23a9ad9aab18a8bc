// Prints the GB/s at which all cores together read memory, with the number of streams to a core that does best.

#include <omp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

typedef uint64_t Line __attribute__((vector_size(64)));

enum { BYTES = 1 << 30, HUGE_PAGE = 2 << 20, MOST_STREAMS = 16, PASSES = 16, LINES_AHEAD = 32 };

static volatile uint64_t keeps_the_reads;

static void read_in_streams(const Line *lines, size_t count, size_t streams) {
    // An odd length keeps the streams out of each other's cache sets.
    size_t length = (count / streams - 2) | 1;
    Line sum = {0};
    for (size_t line = 0; line < length; line++) {
        for (size_t stream = 0; stream < streams; stream++) {
            const Line *next = lines + stream * length + line;
            __builtin_prefetch(next + LINES_AHEAD);
            sum += *next;
        }
    }
    for (size_t word = 0; word < sizeof(Line) / sizeof(uint64_t); word++) {
        keeps_the_reads += sum[word];
    }
}

int main(void) {
    Line *lines = aligned_alloc(HUGE_PAGE, BYTES);
    if (!lines) {
        perror("read_bandwidth");
        return 1;
    }
    madvise(lines, BYTES, MADV_HUGEPAGE);
    memset(lines, 1, BYTES);
    double best = 0;
    for (size_t streams = 1; streams <= MOST_STREAMS; streams *= 2) {
        double start = omp_get_wtime();
#pragma omp parallel
        for (int pass = 0; pass < PASSES; pass++) {
            size_t count = BYTES / sizeof(Line) / omp_get_num_threads();
            read_in_streams(lines + omp_get_thread_num() * count, count, streams);
        }
        double rate = (double)PASSES * BYTES / (omp_get_wtime() - start) / 1e9;
        best = rate > best ? rate : best;
    }
    printf("%.1f\n", best);
}
