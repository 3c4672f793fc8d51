/* Lists whose nodes have a `next`, and a `link` to whatever points at them. A node can thus leave
 * without knowing its list, and its `link` is NULL while it is in none. */
#pragma once

#define LINK_IN(list, node)                                                                        \
    do {                                                                                           \
        if (((node)->next = *(list))) (node)->next->link = &(node)->next;                          \
        (node)->link = (list);                                                                     \
        *(list) = (node);                                                                          \
    } while (0)

#define LINK_OUT(node)                                                                             \
    do {                                                                                           \
        if (!(node)->link) break;                                                                  \
        if ((*(node)->link = (node)->next)) (node)->next->link = (node)->link;                     \
        (node)->link = NULL;                                                                       \
    } while (0)
