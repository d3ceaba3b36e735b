# The names under which data sets and the logs of chat APIs keep text, in lower case.

# In a record.
text: [text, content]
lesser_text: [sequence, value] # if it has none of the others
system: [system, system_prompt, system_message, instructions, systeminstruction, system_instruction]
history: [history, chat_history, messages, conversations, conversation, chat, dialog, dialogue,
          turns, contents]
prompt: [instruction, prompt, question, query, problem, input, inputs, context, request]
lesser_prompt: [user, human] # if it has a reply, and no other prompt: `user` is often an id
reply: [completion, response, output, outputs, solution, answer, answers, assistant, reply, target,
        targets, generation, generated_text, message, canonical_solution]
# Each of these is a reply of its own to the same prompt.
rival_reply: [chosen, rejected, preferred_output, non_preferred_output, response_a, response_b,
              response_0, response_1, conversation_a, conversation_b]
rival_replies: [choices, candidates, responses, completions, generations]
tools: [tools, functions]
# A log may keep all of those inside one of these.
envelope: [request, request_body, body, payload, params, kwargs, input, inputs, row, data, record]
# A JSON file may be one object, with its list of records in one of these.
wrapper: [data, rows, records, examples, items, instances, train]

# In a message.
role: [role, from, speaker, author, sender]
content: [content, value, text, parts, message, refusal]
reasoning: [reasoning_content, reasoning, thinking, thought, reasoning_details, rationale, cot,
            complex_cot, tool_plan]
calls: [tool_calls, function_call]

roles:
  human: user
  prompter: user
  gpt: assistant
  chatgpt: assistant
  bard: assistant
  bing: assistant
  bot: assistant
  ai: assistant
  model: assistant
  function: tool
  function_response: tool
  observation: tool

# A part of a message is known by its `type` or, in Gemini's and Bedrock's APIs, by its only key.
call_parts: [tool_use, server_tool_use, tool_call, function_call, functioncall, tooluse]
result_parts: [tool_result, function_call_output, function_response, functionresponse, toolresult]
reasoning_parts: [thinking, reasoning, redacted_thinking]
media_parts: [image, image_url, input_image, audio, audio_url, input_audio, video, video_url, file,
              input_file, document, inlinedata, inline_data, filedata, file_data]
