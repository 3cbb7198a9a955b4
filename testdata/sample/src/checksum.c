#include "words.h"

static uint32_t table[256];
static int table_ready;

// CRC-32.
uint32_t checksum(const void *bytes, size_t size) {
  for (; table_ready < 256; table_ready++) {
    uint32_t entry = table_ready;
    for (int bit = 0; bit < 8; bit++) entry = entry >> 1 ^ (entry & 1 ? 0xedb88320 : 0);
    table[table_ready] = entry;
  }
  uint32_t crc = ~0u;
  for (const uint8_t *at = bytes; size--; at++) crc = crc >> 8 ^ table[(crc ^ *at) & 0xff];
  return ~crc;
}
