int from_member(void) { return 3; }
