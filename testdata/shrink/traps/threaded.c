// Direct threading: a label from data, plus distances that the assembler folded, stored for later.
volatile int one = 1, ten = 10, hundred = 100;
volatile char program[] = {2, 1, 1, 0, 3};
void *volatile threaded[5];

int main(void) {
  static const int distances[] = {0, &&tens - &&units, &&hundreds - &&units, &&done - &&units};
  for (int i = 0; i < 5; i++) threaded[i] = &&units + distances[(int)program[i]];
  void *volatile *next = threaded;
  int sum = 0;
  goto **next++;
units: sum += one; goto **next++;
tens: sum += ten; goto **next++;
hundreds: sum += hundred; goto **next++;
done: return sum != 121;
}
