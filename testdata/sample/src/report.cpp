#include <stdio.h>

#include "words.h"

namespace {

struct TooRare {
  int rank;
};

// Its destructor gives the functions that hold one a landing pad.
struct Rule {
  Rule() { puts("--------"); }
  ~Rule() { puts("========"); }
};

__attribute__((noinline)) void print_row(int rank) {
  if (rank >= word_count || words[rank].count < least_count) throw TooRare{rank};
  printf("%3d %s\n", words[rank].count, words[rank].text);
}

__attribute__((noinline)) void print_table(int rows) {
  Rule rule;
  for (int rank = 0; rank < rows; rank++) print_row(rank);
}

}  // namespace

int report(int rows) {
  try {
    print_table(rows);
    return rows;
  } catch (const TooRare &stop) {
    printf("%d rarer words are left out\n", word_count - stop.rank);
    return stop.rank;
  }
}
