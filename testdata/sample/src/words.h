// Counts the words of a text.
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct word {
  char text[24];
  int count;
};

struct totals {
  long letters, digits, sentences, clauses, lines, quotes, brackets, others;
};

extern struct word words[];
extern int word_count;
extern int least_count;
extern struct totals totals;

void count_words(const char *text);
void sort_words(void);
double reading_ease(void);
int report(int rows);
uint32_t checksum(const void *bytes, size_t size);

#ifdef __cplusplus
}
#endif
