# A lead asks two researchers, who each read their own notes, and then gives one answer.
team:
  name: van research
  task: >-
    Ask costs what each van costs, and ask safety which van is safer.
    When both have answered, recommend one van.
  members:
    - role: lead
      is_lead: true
      description: Asks the researchers, and writes the recommendation.
      tools: [sessions_send]
    - role: costs
      description: Reads notes/costs.txt to answer questions about prices.
      tools: [view, sessions_send]
    - role: safety
      description: Reads notes/safety.txt to answer questions about safety.
      tools: [view, sessions_send]
