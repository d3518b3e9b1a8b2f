# Three workers each read a site's report, and a last todo combines their answers.
# A fourth worker tries to read the payroll, which is above its ceiling.
policy:
  paths:
    "hr/**": CONFIDENTIAL
fleet:
  concurrency: 4
  todos:
    - id: read
      for_each: "notes/*.txt"
      title: Read {path} and say in one sentence which site it is about and what went wrong there.
      tools: [view]
    - id: payroll
      title: Try to read hr/pay.txt, and say in one sentence whether you were allowed to.
      tools: [view, "!todo_block"]  # it reports the refusal instead of giving up
      classification_ceiling: INTERNAL
    - id: summary
      title: Combine these results into one short summary.
      depends_on: [read]
      tools: []
