/* Finding things in a queue's pages, and waking its members. See queue.h. */
#include "core/queue.h"

size_t queue_headers_at(uint32_t items) {
    const size_t end = sizeof(QueueControl) + 8 * (size_t)OF(2 * items + 1, 0);
    return end + -end % ITEM_HEADER_BYTES;
}

void queue_open(Queue *queue, uint32_t member) {
    QueueControl *control = queue->control;
    queue->items = RECORDS_FOR(queue->max_items);
    queue->ledger = (Ledger){&control->head, control->words, control->logs,
                             OF(2 * queue->items + 1, 0), member};
    queue->headers = (char *)control + queue_headers_at(queue->items);
}

uint32_t queue_peek(const Queue *queue, uint32_t index) {
    return (uint32_t)atomic_load(&queue->ledger.words[index]);
}

uint64_t want_next_mark(Mark *mark) {
    const uint64_t reached = atomic_load(&mark->reached), wanted = atomic_load(&mark->wanted);
    const uint64_t value = (reached > wanted ? reached : wanted) + 1;
    atomic_store(&mark->wanted, value);
    return value;
}

ItemHeader *item_header(const Queue *queue, uint32_t record) {
    return (ItemHeader *)(queue->headers + (size_t)ITEM_HEADER_BYTES * (record - 1));
}

void spread_news(SharedCell *shared) {
    Cell cell = {.shared = shared};
    cell_promise(&cell, cell_promised(&cell) + 1);
}

void wake_asker(const Queue *queue, uint32_t asker, uint32_t item) {
    atomic_fetch_add(&item_header(queue, item + queue->items)->news, 1);
    spread_news(&queue->control->answers[asker % MOST_WRITERS]);
}

void wake_all(const Queue *queue) {
    const uint32_t fresh = queue_peek(queue, FRESH);
    spread_news(&queue->control->arrivals);
    spread_news(&queue->control->room);
    for (uint32_t item = 1; item <= queue->items && item <= fresh; item++) {
        const uint32_t asker = queue_peek(queue, OF(item, ASKER));
        if (asker) wake_asker(queue, asker, item);
    }
}
