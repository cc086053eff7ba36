# Replies that are right, and wrong ones that hold the right answer somewhere. Model-labelled.
- reward: number
  answer: 7
  right:
    - 'It is 7, not 8.'
    - 'It is not 8 but 7.'
    - 'It is 7 or 14/2.'
    - 'The answer is 8. Wait, no, it is 7.'
    - '\boxed{8} is wrong. The answer is 7.'
    - 'First \boxed{8}, but that forgets one, so \boxed{7}.'
    - 'The answer is $\boxed{7}$. I took 3 steps.'
    - "**Final Answer**\n\\[\n\\boxed{7}\n\\]"
    - "Final answer:\n$$\n7\n$$"
    - "Answer:\n\n7 apples, from 3 trees"
    - 'She has 10 - 3 = <<10-3=7>>7 apples.'
    - 'She pays $3 + $4 = $7.'
    - 'She makes **$7** every day.'
    - 'There are 7 left over.'
    - 'It takes 7 years, which is not long.'
    - 'So $x = 7$.'
    - 'It is 10 minus 3.'
    - 'It is 7km.'
    - 'It costs $7/h.'
    - 'A 7-year-old.'
    - '<answer>7</answer>'
    - '{"answer": 7}'
    - '答案是7。'
    - '７'
    - '7.00'
    - "#### Step 1\n3\n#### Step 2\nShe sold 7 clips."
    - '7 km/h'
    - '\boxed{7 apples}'
    - '\boxed{7\text{ apples}}'
    - '\boxed{\text{7 apples}}'
    - '\boxed{\textbf{7}}'
    - '\boxed{\$7.00}'
    - '\boxed{7^\circ}'
    - '\boxed{7\,\text{m/s}^2}'
    - '\boxed{x = 7}'
    - '\boxed{x = 3 + 4 = 7}'
    - '\boxed{\boxed{7}}'
    - '\boxed{\log_2 128}'
  wrong:
    - 'It is 8, not 7.'
    - 'The answer is not 7.'
    - "The answer isn't 7."
    - "I don't think the answer is 7."
    - 'It cannot be 7.'
    - 'It is 8 rather than 7.'
    - '7 is wrong.'
    - 'Is it 7? No, it is not.'
    - 'The answer is 7. Wait, no, it is 8.'
    - '\boxed{7} is wrong. The answer is 8.'
    - 'I had \boxed{7}, but the answer is 8.'
    - 'It is not \boxed{7}.'
    - '\boxed{8} or \boxed{7}'
    - '$\boxed{8}$, $\boxed{7}$'
    - '\boxed{6} \boxed{7}'
    - "\\boxed{6}\n\nor\n\n\\boxed{7}"
    - 'The answer is 7, but it could be 8.'
    - 'It is 8 or 7.'
    - 'It is 8 cats or maybe 7 cats.'
    - 'The answer is 7 (or 8).'
    - 'The answer is 7 or 8'
    - 'x = 3 or x = 7'
    - 'It is 5, 6, 7'
    - 'It is between 5 and 7.'
    - 'It takes 5 to 7 days.'
    - 'It takes 5-7 days.'
    - 'It is 3 out of 7.'
    - 'It is less than 7.'
    - 'The answer is at least 7.'
    - 'It is 7 or more.'
    - 'So x > 7.'
    - 'So x ≠ 7.'
    - 'So $x \le 7$.'
    - 'It is ±7.'
    - 'It is negative 7.'
    - 'It is minus 7.'
    - 'It is 7 million.'
    - 'It is 7k.'
    - 'It is 7 squared.'
    - 'It is 7 and a half.'
    - 'It is 7 tenths.'
    - 'It is the square root of 7.'
    - 'It is 7 pi.'
    - 'It is 7x.'
    - 'It is 7i.'
    - 'It is f(7).'
    - 'It is \binom{7}{k}.'
    - '7 Million'
    - "#### Step 7\nIt is 8."
    - 'The answer is 7 less than 100.'
    - 'It is 7ab.'
    - 'It is xyz + 7.'
    - 'It is 7 + x.'
    - 'It is x + 7.'
    - 'It is x/7.'
    - 'It is ln(7).'
    - 'It is log 7.'
    - 'It is 3,7.'
    - 'It is 1 007.'
    - 'It is at 3:07.'
    - 'It is version 1.2.7.'
    - 'It is COVID-7.'
    - 'It is 7.001.'
    - '\boxed{7!}'
    - '\boxed{7t}'
    - '\boxed{7ab}'
    - '\boxed{7 + c}'
    - '\boxed{7\mathrm{i}}'
    - '\boxed{7\pi}'
    - '\boxed{\pm 7}'
    - '\boxed{x \ne 7}'
    - '\boxed{x \ge 7}'
    - '\boxed{x = 3, y = 7}'
    - '\boxed{[7, 8]}'
    - '\boxed{7 \text{ million}}'
    - '\boxed{7 \text{ or more}}'
    - '\boxed{8 \text{ or } 7}'
    - '\boxed{\text{not } 7}'
    - '\boxed{\text{less than 7}}'
    - '\boxed{7_{8} + 1}'
    - '\boxed{0.\overline{7}}'
    - 'Of 7 cats, \boxed{}'
    - 'Of 7 cats, \boxed{\text{none}}'
    - 'Of 7 cats, the answer is unknown.'
    - "The answer is:\n7\n</think>8"
- reward: number
  answer: 2500000
  right: ['It is 2.5 million.', '\boxed{2.5 \text{ million dollars}}', '2 500 000', '\boxed{2.5 \times 10^6}', '$2,500,000.00']
  wrong: ['2500000.5', '\boxed{\frac{5000001}{2}}', '2.5', '2.5 billion', '2.500.000,5']
- reward: number
  answer: 6.022e+23
  right: ['6.022e23', '\boxed{6.022 \times 10^{23}}', 'It is 6.022 × 10²³ atoms.']
  wrong: ['6.022', '23', '6.022e-23', '\boxed{6.023 \times 10^{23}}']
- reward: number
  answer: 0
  right: ['0', '-0.0', '\boxed{\sin \pi}', '\boxed{1 - 1}']
  wrong: ['', '1e-30', '\boxed{10^{-30}}', '\boxed{e^{-100}}', '\boxed{\emptyset}', 'It is 1 000.', 'It is at 10:00.']
- reward: number
  answer: 'x = 2t'
  right: ['\boxed{2t}', '\boxed{x = t + t}']
  wrong: ['2', '\boxed{2s}', '\boxed{y = 2t}']
- reward: number
  answer: '\{1, 0\}'
  right: ['\boxed{0, 1}']
  wrong: ['0', '\boxed{1, 0.0000001}', '\boxed{0, 1, 2}']
- reward: multiple_choice
  answer: B
  right:
    - 'It is B, not C.'
    - 'Answer: B, not A or C.'
    - 'A and C are wrong, so B.'
    - "It isn't A. I would go with B."
    - 'B because it does not fly.'
    - 'B is correct.'
    - 'Option B'
    - '**B**'
    - '**B.** Vitamin C'
    - 'B) A dog'
    - 'The answer is B) A and C'
    - '\boxed{(B)\ 5}'
    - '[B]'
    - 'The correct option is (B) Paris.'
    - 'The best answer is **B. Paris**.'
    - 'The answer is B. A is too small.'
    - "A. No\nB. Yes\nC. No\n\nAnswer: B"
    - 'Answer: C. Wait, no, it is B.'
    - 'Answer: $B$'
    - 'The answer is $\boxed{\text{B}}$.'
    - "\\[\n\\boxed{\\textbf{(B) } 12}\n\\]"
    - '\boxed{b}'
    - '<answer>B</answer>'
    - '{"answer": "B"}'
    - '答案是B。'
  wrong:
    - 'It is C, not B.'
    - 'The answer is not B.'
    - "It isn't B."
    - 'It is not (B).'
    - 'It is not option B.'
    - 'It is not A or B.'
    - "I don't think the answer is B."
    - 'I rule out B.'
    - 'B is false.'
    - 'B cannot be right.'
    - 'Anything but B.'
    - 'Neither A nor B.'
    - 'Answer: B. Wait, no, it is C.'
    - 'Answer: b or c'
    - 'Answer: B (or C)'
    - 'Answer: B or maybe C'
    - 'Answer: B (cats) or C (dogs)'
    - 'Answer: B/C'
    - 'Answer: B and D'
    - 'Answer: BC'
    - 'Answer: B, maybe C'
    - 'B. That is too small, so C.'
    - 'The answer is B₂.'
    - 'Answer: B C'
    - 'B. Or C.'
    - '\boxed{C} or \boxed{B}'
    - '\boxed{\text{B or C}}'
    - '\boxed{B^2}'
    - '\boxed{B = 5}'
    - '\boxed{\vec{B}}'
    - '\boxed{\text{not B}}'
    - 'It is vitamin B.'
    - 'It is hepatitis B.'
    - 'B cells make them.'
    - 'The answer is B-cells.'
    - 'The answer is b^2.'
    - 'The answer is b + c.'
    - 'The answer is B12.'
    - 'It was in 300 B.C.'
    - 'The field $\vec B$ grows.'
    - "<think>Answer: B"
- reward: exact_match
  answer: red
  right: ['\boxed{red}, \boxed{Red}', 'Not \boxed{blue} but \boxed{red}']
  wrong: ['\boxed{blue} or \boxed{red}', 'It is not \boxed{red}.', 'not red', '**red** or **blue**', '\boxed{red} is wrong.']
