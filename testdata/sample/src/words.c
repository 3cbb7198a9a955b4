#include "words.h"

#include <stdlib.h>
#include <string.h>

enum { CAPACITY = 128 };

struct word words[CAPACITY];
int word_count;
int least_count = 1;
struct totals totals;

static long syllables, words_seen;
static _Thread_local struct word pending;
static _Thread_local size_t pending_length;
static const char *const ignored[] = {"a", "an", "and", "in", "is", "of", "the", "to"};

static int is_ignored(const char *text) {
  for (size_t i = 0; i < sizeof ignored / sizeof *ignored; i++)
    if (strcmp(text, ignored[i]) == 0) return 1;
  return 0;
}

__attribute__((noinline)) static void finish_word(void) {
  if (pending_length == 0) return;
  pending.text[pending_length] = 0;
  pending_length = 0;
  words_seen++;
  for (const char *at = pending.text; *at; at++)
    syllables += strchr("aeiouy", *at) && (at == pending.text || !strchr("aeiouy", at[-1]));
  if (is_ignored(pending.text)) return;
  int i = 0;
  while (i < word_count && strcmp(words[i].text, pending.text) != 0) i++;
  if (i == CAPACITY) return;
  if (i == word_count) words[word_count++] = pending;
  words[i].count++;
}

// The switch becomes a jump table.
static void count_other(char c) {
  switch (c) {
    case '!': case '.': case '?': totals.sentences++; break;
    case ',': case ':': case ';': totals.clauses++; break;
    case '"': case '\'': totals.quotes++; break;
    case '(': case ')': totals.brackets++; break;
    case '0' ... '9': totals.digits++; break;
    case '\n': totals.lines++; break;
    case ' ': break;
    default: totals.others++;
  }
}

void count_words(const char *text) {
  for (; *text; text++) {
    char lower = *text | 0x20;
    if (lower >= 'a' && lower <= 'z') {
      totals.letters++;
      if (pending_length + 1 < sizeof pending.text) pending.text[pending_length++] = lower;
    } else {
      finish_word();
      count_other(*text);
    }
  }
  finish_word();
}

static int commonest_first(const void *left, const void *right) {
  const struct word *a = left, *b = right;
  return a->count != b->count ? b->count - a->count : strcmp(a->text, b->text);
}

void sort_words(void) { qsort(words, word_count, sizeof *words, commonest_first); }

// Flesch's formula. Its constants are loaded from a literal pool.
double reading_ease(void) {
  if (words_seen == 0 || totals.sentences == 0) return 0;
  return 206.835 - 1.015 * words_seen / totals.sentences - 84.6 * syllables / words_seen;
}
