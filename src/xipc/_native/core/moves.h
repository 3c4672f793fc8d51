/* The moves of a queue's records from one state to the next. See queue.h. */
#pragma once

#include "core/queue.h"

/* What a move returns. Those from SHUT on are refusals, which the user hears of. */
enum { MADE, NOT_YET, NO_RECORD, UNWANTED, SHUT, DRAINED, STALE, TWICE, ORPHANED, OVER };

int make_move(const Queue *queue, Move *move); /* or BROKEN. It wakes those whom that concerns. */

/* Each of these can be a move's `make`. */
typedef int Make(Step *step, Move *move);
Make claim_record, place_record, publish_record, release_record, put_back_record, sweep_drained,
    take_item, dismiss_item, collect_reply, cancel_request, enter_phase, keep_record, stop_keeping;
